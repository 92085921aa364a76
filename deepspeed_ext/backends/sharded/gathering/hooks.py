"""Tells the policy when each unit runs, in forward and in backward. See Note [Gathering].

Note [When a backward is over]
    Autograd runs nodes in the reverse of the order in which they were made. So when it gets to the output of one call,
    it is done with every call that began after that one had ended. The rest are done when the graph task ends. This
    needs no hook on a module's inputs, which may come by keyword, or have no gradient.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from deepspeed import zero
from torch import nn
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from .... import compat
from ....state.checksums import Checksums
from .policy import Policy
from .units import Params, Unit
from .writes import ForwardWrites, WeightsBefore

_CALL = "deepspeed_ext.call"
_marked_kinds: set[type] = set()
"""The classes of the nodes that have been given a call. To ask any node for its metadata would allocate it."""


@dataclass(eq=False)
class Call:
    """One run of a unit's forward."""

    unit: Unit
    params: Params
    began: int
    first_node: int
    """The sequence number of the first autograd node that it could have made."""
    with_gradients: bool
    recomputed: bool
    ended: int = -1
    snapshot: WeightsBefore | None = None
    """None until the weights are whole. If gathering them has raised, they may hold anything."""


def calls_of(kind: type, nodes: Iterable[Node]) -> list[tuple[Node, Call]]:
    """Those of these nodes of one class before which a call's weights are gathered, each with that call."""
    return [(node, call) for node in nodes if (call := _metadata(node).get(_CALL))] if kind in _marked_kinds else []


def _metadata(node: Any) -> dict[str, Any]:
    return node.metadata  # torch declares it as a method


class GatherHooks:
    """Owns the calls that are running. Inside a layer, a module's hooks gather and release nothing."""

    def __init__(
        self, model: nn.Module, policy: Policy, writes: ForwardWrites, check: Callable[[Unit, Params, bool], None]
    ) -> None:
        """``check`` runs before a forward uses these parameters, and is told whether the call is the outermost."""
        self._predictable = True
        """Whether all ranks' backward will need the same weights in the same order."""
        self._model = model
        self._policy = policy
        self._writes = writes
        self._check = check
        self._units: dict[nn.Module, Unit] = {}
        self._handles: dict[nn.Module, list[RemovableHandle]] = {}
        self._clock = count()
        self._running: list[Call] = []
        self._in_backward: dict[int, list[Call]] = {}
        """By graph task. A reentrant checkpoint starts one inside another."""
        self._recomputed: list[Call] = []
        """Recomputed forwards that have ended and still hold their weights."""

    def install(self, units: dict[nn.Module, Unit]) -> list[RemovableHandle]:
        """Hooks exactly these modules, and returns all handles. An existing hook keeps its place in the order."""
        self._units = units
        for module, handles in list(self._handles.items()):
            if module not in units or handles[0].id not in module._forward_pre_hooks:
                for handle in self._handles.pop(module):
                    handle.remove()
        # The hooks are functions, which a deep copy of a module shares and does not follow into the optimizer.
        begin, end = torch.compiler.disable(self._before_forward), torch.compiler.disable(self._after_forward)

        def before(module: nn.Module, _: object) -> None:
            if not self._is_covered(module):
                begin(module)

        def after(module: nn.Module, _: object, output: Any) -> Any:
            if self._is_covered(module) and isinstance(output, torch.Tensor) and not output.requires_grad:
                return None
            return end(module, output)

        for module in units.keys() - self._handles.keys():
            # A checkpoint ends its recomputation with an exception, so the second must run after one too.
            self._handles[module] = [
                module.register_forward_pre_hook(before),
                module.register_forward_hook(after, always_call=True),
            ]
        return [handle for handles in self._handles.values() for handle in handles]

    @contextmanager
    def unpredictable(self) -> Iterator[None]:
        self._predictable = False
        try:
            yield
        finally:
            self._predictable = True

    def forget_calls(self) -> None:
        """Forgets the running calls, which an exception may have cut short."""
        for _ in self._running:
            compat.pop_running_module()
        self._running, self._in_backward, self._recomputed = [], {}, []
        self._policy.release_all()

    # Forward

    def borrow(self, param: nn.Parameter) -> None:
        """If a unit is running, it holds this idle parameter too: now, in its backward, and in its later calls."""
        if self._running:
            call = self._running[-1]
            zero.register_external_parameter(call.unit.module, param)
            call.params += (param,)
            self._policy.borrow(param)

    def _is_covered(self, module: nn.Module) -> bool:
        return bool(self._running) and module in self._running[-1].unit.inside

    def _before_forward(self, module: nn.Module) -> None:
        unit = self._units.get(module)
        if unit is None:
            return
        recomputed, outermost = torch._C._current_graph_task_id() != -1, not self._running
        if outermost and not recomputed and self._in_backward:
            self.forget_calls()
        call = Call(
            unit, unit.params(), next(self._clock), torch.autograd._get_sequence_nr(), _makes_a_graph(), recomputed
        )
        if not recomputed:
            self._check(unit, call.params, outermost)
            if outermost:
                self._policy.begin_pass(unit, module is self._model, call.with_gradients)
        self._running.append(call)
        compat.push_running_module(module)
        if call.params and recomputed:
            self._calls_in_backward()
            # A checkpoint that is not reentrant looks at the shapes of all that was saved, once it has recomputed.
            inspected = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
            self._policy.enter_backward(unit, call.params, [] if inspected else self._take_recomputed(), True)
        elif call.params:
            self._policy.begin_forward(unit, call.params, call.with_gradients)
        call.snapshot = self._writes.before(unit, call.params) if call.params else WeightsBefore({}, Checksums())

    def _after_forward(self, module: nn.Module, output: Any) -> Any:
        call = self._running[-1] if self._running else None
        if call is None or module is not call.unit.module:
            if call and self._is_covered(module) and torch.is_grad_enabled():
                # A loss may use this output and not the layer's, as when features are distilled.
                self._gather_before(call, [output] if torch.is_tensor(output) else tree_leaves(output))
            return None
        self._running.pop()
        compat.pop_running_module()
        call.ended, had_params = next(self._clock), bool(call.params)
        if len(params := call.unit.params()) > len(call.params):  # DeepSpeed has gathered what it borrowed
            self._policy.hold(param for param in params if param not in set(call.params))
            call.params = tuple(dict.fromkeys([*call.params, *params]))
        if call.params and call.snapshot is not None:
            self._writes.after(call.unit, call.params, call.snapshot)
            output = compat.map_tensors(partial(self._pass_on, call), output)
        if call.recomputed:
            self._recomputed.append(call)
            return output
        if had_params:
            self._policy.end_forward(call.unit, call.params, call.with_gradients)
        else:
            self._policy.let_go(call.params)
        if not self._running:
            self._policy.end_pass(call.unit, call.with_gradients, failed=output is None and any(sys.exc_info()))
        return output

    def _pass_on(self, call: Call, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            # Transforms such as torch.func.grad refuse this form of function, and the other form is much slower.
            tensor = tensor.clone() if torch._C._are_functorch_transforms_active() else _Alias.apply(tensor)
            self._gather_before(call, [tensor])
        # A module may return a parameter, such as a bias that its caller adds. An alias outlives the release.
        return tensor.detach() if compat.is_sharded(tensor) else tensor

    def _gather_before(self, call: Call, outputs: Sequence[object]) -> None:
        for output in outputs:
            node = output.grad_fn if isinstance(output, torch.Tensor) else None
            if node is not None and node._sequence_nr() >= call.first_node and _CALL not in _metadata(node):
                _metadata(node)[_CALL] = call
                _marked_kinds.add(type(node))
                node.register_prehook(partial(self._before_backward, call))

    # Backward. See Note [When a backward is over].

    @torch.compiler.disable
    def _before_backward(self, call: Call, _gradients: object) -> None:
        calls = self._calls_in_backward()
        if call not in calls:
            over = [other for other in calls if other.began > call.ended >= 0]
            calls[:] = [*(other for other in calls if other not in over), call]
            finished = [other.params for other in over] + self._take_recomputed()
            self._policy.enter_backward(call.unit, call.params, finished, recomputing=False)

    def _calls_in_backward(self) -> list[Call]:
        task = torch._C._current_graph_task_id()
        if task not in self._in_backward:
            if not self._in_backward:
                self._policy.begin_backward(self._predictable)
            self._in_backward[task] = []
            torch.autograd.Variable._execution_engine.queue_callback(partial(self._after_backward, task))
        return self._in_backward[task]

    def _after_backward(self, task: int) -> None:
        for params in [call.params for call in self._in_backward.pop(task, [])] + self._take_recomputed():
            self._policy.let_go(params)
        if not self._in_backward:
            self._policy.end_backward(self._predictable)

    def _take_recomputed(self) -> list[Params]:
        calls, self._recomputed = self._recomputed, []
        return [call.params for call in calls]


def _makes_a_graph() -> bool:
    """A reentrant checkpoint runs its forward without gradients too, but also turns forward-mode ones off."""
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class _Alias(torch.autograd.Function):
    """The identity. Its node stays in the graph, where that of a view would be replaced by an in-place operation."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]
