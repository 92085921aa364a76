"""Hooks that hand finished gradients to stock's reduce path. None of them needs a gathered parameter.

Note [Leaf modules]
    Ranks may use different experts of a leaf module, so its parameters cannot be reduced one by one as they finish.
    All of them are reduced together, with zeros for the unused, once backward reaches the module's input. Whatever
    that misses, such as a module with integer inputs or a weight tied to one outside, is reduced when backward ends.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.utils import count_used_parameters_in_backward
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from ..state.shard import Shard, set_flag
from ..switching.requires_grad import with_gradient_input
from .backend import Stock, reduce_buckets


class GradientHooks:
    def __init__(self, zero: Stock) -> None:
        self._zero = zero
        self._handles: dict[Shard, list[RemovableHandle]] = {}
        self._plain: list[nn.Parameter] = []
        self._leaves: dict[nn.Module, _Leaf] = {}

    def watch(self, shards: Iterable[Shard]) -> None:
        """Hook exactly these."""
        wanted = dict.fromkeys(shards)
        for shard in self._handles.keys() - wanted.keys():
            for handle in self._handles.pop(shard):
                handle.remove()
            shard.param.grad = None
        self._plain = []
        for leaf in self._leaves.values():
            leaf.params = []
        for shard in wanted:
            module = getattr(shard.param, "ds_z3_leaf_module", None)
            if module is not None and module not in self._leaves:
                self._leaves[module] = _Leaf(module, self)
            (self._plain if module is None else self._leaves[module].params).append(shard.param)
            if shard not in self._handles:
                shard.param.grad = None
                hook = self._on_gradient if module is None else self._leaves[module].mark_pending
                # Registering needs the flag, which is off while a freeze waits for the next forward.
                flag = shard.param.requires_grad
                set_flag(shard.param, True)
                self._handles[shard] = [shard.param.register_post_accumulate_grad_hook(hook)]
                if module is None:
                    self._handles[shard].append(shard.param.register_hook(partial(self._before_gradient, shard)))
                set_flag(shard.param, flag)
        for module in [module for module, leaf in self._leaves.items() if not leaf.params]:
            self._leaves.pop(module).remove()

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

    def _before_gradient(self, shard: Shard, _: torch.Tensor) -> None:
        # Under reentrant checkpointing a parameter that ran twice gets two gradients. The first waits in a bucket.
        if shard.param.grad is not None:
            reduce_buckets(self._zero)

    def _on_gradient(self, param: torch.Tensor) -> None:
        self._in_backward(partial(self._zero.reduce_ready_partitions_and_remove_grads, param))

    def _in_backward(self, reduce: partial[None]) -> None:
        """Keep stock's count of hooks, by which a plain ``loss.backward()`` finds its end."""
        zero = self._zero
        recount = zero.should_refresh_expected_hook_count()
        zero.reenter_backward_if_needed()
        reduce()
        expected = count_used_parameters_in_backward(self._plain) + len(self._leaves) if recount else 0
        zero.update_hook_state_and_maybe_run_epilogue(expected)

    def _reduce_leaf(self, leaf: _Leaf) -> None:
        leaf.pending = False
        for param in leaf.params:
            if param.requires_grad:
                if param.grad is None:
                    # A partitioned parameter accepts only an empty gradient, which can then be pointed anywhere.
                    param.grad = torch.empty_like(param)
                    param.grad.data = param.new_zeros(param.ds_shape)  # type: ignore[attr-defined]
                self._zero.reduce_ready_partitions_and_remove_grads(param)
        # The module may have run twice, and its next gradient must not be added to one that waits in a bucket.
        reduce_buckets(self._zero)


class _Leaf:
    """A leaf module with trainable parameters. See Note [Leaf modules]."""

    def __init__(self, module: nn.Module, hooks: GradientHooks) -> None:
        self.params: list[nn.Parameter] = []
        self.pending = False
        self._hooks = hooks
        # Functions, which a deep copy of the module shares and does not follow into the optimizer.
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
