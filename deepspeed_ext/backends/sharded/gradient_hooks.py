"""Hooks that hand finished gradients to DeepSpeed's reduction. None of them needs a gathered parameter.

Note [Leaf modules]
    Ranks may use different experts of a leaf module, so its parameters cannot be reduced one by one as they finish.
    All of them are reduced together, with zeros for the unused, once backward reaches the module's input. Whatever
    that misses, such as a module with integer inputs or a weight tied to one outside, is reduced when backward ends.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from ... import compat
from ...model.requires_grad import with_gradient_input
from ...runtime.window import GradientWindow
from ..parameter_hooks import hook_parameter
from .reduction import ShardedReduction


class GradientHooks:
    """Owns the autograd hooks of the trainable parameters, and of the leaf modules that hold any."""

    def __init__(self, zero: compat.Stage3Optimizer, reduction: ShardedReduction, window: GradientWindow) -> None:
        self._zero = zero
        self._reduction = reduction
        self._window = window
        self.params: list[nn.Parameter] = []
        self._paused = False
        self._handles: dict[nn.Parameter, list[RemovableHandle]] = {}
        self._plain: list[nn.Parameter] = []
        self._leaves: dict[nn.Module, _Leaf] = {}

    def watch(self, params: Collection[nn.Parameter]) -> None:
        """Hooks exactly these parameters."""
        for param in self._handles.keys() - set(params):
            for handle in self._handles.pop(param):
                handle.remove()
            param.grad = None
        self.params, self._plain = list(params), []
        for leaf in self._leaves.values():
            leaf.params = []
        for param in params:
            module = compat.leaf_module_of(param)
            if module is not None and module not in self._leaves:
                self._leaves[module] = _Leaf(module, self)
            (self._plain if module is None else self._leaves[module].params).append(param)
            if param in self._handles:
                continue
            if module is None:
                self._handles[param] = hook_parameter(param, self._window, self._before_gradient, self._on_gradient)
            else:
                self._handles[param] = hook_parameter(param, self._window, None, self._leaves[module].mark_pending)
        for module in [module for module, leaf in self._leaves.items() if not leaf.params]:
            self._leaves.pop(module).remove()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside the block gradients stay in ``param.grad``, until ``reduce_in_order``."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def unreduced(self) -> list[bool]:
        """For each of ``params``, whether it has a gradient that ``reduce_in_order`` would take."""
        return list(map(self._reduction.has_gradient, self.params))

    def reduce_in_order(self, params: Iterable[nn.Parameter]) -> None:
        self.forget_pending()
        self._reduce_together(params)

    def reduce_pending(self) -> None:
        for leaf in self._leaves.values():
            if leaf.pending:
                self._reduce_leaf(leaf)

    def forget_pending(self) -> None:
        for leaf in self._leaves.values():
            leaf.pending = False

    def on_leaf_input(self, leaf: _Leaf, _gradients: object) -> None:
        if leaf.params:  # the graph may be older than the last switch
            self._in_backward(partial(self._reduce_leaf, leaf))

    def _before_gradient(self, param: nn.Parameter, gradient: torch.Tensor | None) -> None:
        if gradient is None:  # backward has worked out only the packed part, and torch may not call the other hook
            if param.grad is None:
                self._on_gradient(param)
            return
        # Under reentrant checkpointing a parameter that ran twice gets two gradients. The first waits in a bucket.
        if param.grad is not None and not self._paused:
            compat.reduce_buckets(self._zero)

    def _on_gradient(self, param: torch.Tensor) -> None:
        self._in_backward(partial(compat.queue_for_reduction, self._zero, param))

    def _in_backward(self, reduce: partial[None]) -> None:
        if not self._paused:
            compat.run_as_gradient_hook(self._zero, reduce, self._plain, len(self._leaves))

    def _reduce_leaf(self, leaf: _Leaf) -> None:
        leaf.pending = False
        self._reduce_together(param for param in leaf.params if param.requires_grad)

    def _reduce_together(self, params: Iterable[nn.Parameter]) -> None:
        for param in params:
            self._reduction.make_up_gradient(param)
            compat.queue_for_reduction(self._zero, param)
        # The module may have run twice, and its next gradient must not be added to one that waits in a bucket.
        compat.reduce_buckets(self._zero)


class _Leaf:
    """A leaf module with trainable parameters. See Note [Leaf modules]."""

    def __init__(self, module: nn.Module, hooks: GradientHooks) -> None:
        self.params: list[nn.Parameter] = []
        self.pending = False
        self._hooks = hooks
        # The hooks are functions, which a deep copy of the module shares and does not follow into the optimizer.
        self._handles = [
            module.register_forward_pre_hook(
                lambda called, *inputs: self._before_forward(*inputs) if called is module else None,
                prepend=True,
                with_kwargs=True,
            ),
            module.register_forward_hook(lambda called, _, out: self._after_forward(out) if called is module else None),
        ]

    def mark_pending(self, _: object) -> None:
        self.pending = True

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before_forward(self, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if not torch.is_grad_enabled() or not any(param.requires_grad for param in self.params):
            return None
        # Otherwise a rank that used no trainable expert would leave the module out of its backward, and hang the rest.
        args, kwargs = with_gradient_input(args, kwargs)
        for node in _nodes((args, kwargs))[:1]:
            node.register_prehook(partial(self._hooks.on_leaf_input, self))
        return args, kwargs

    def _after_forward(self, output: Any) -> None:
        for node in _nodes(output):
            node.register_prehook(self.mark_pending)


def _nodes(values: object) -> list[torch.autograd.graph.Node]:
    return [value.grad_fn for value in tree_leaves(values) if torch.is_tensor(value) and value.grad_fn is not None]
