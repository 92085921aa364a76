"""At stage 0 the averaged gradients are in ``param.grad``, where scripts read, clip and clear them."""

from __future__ import annotations

from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import nn

from ... import ops
from ...distributed.collectives import all_gather_shards
from ...runtime.backend import HeldGradients
from ...runtime.window import GradientWindow
from ...state.shard import Shard
from ...state.trainable_state import TrainableState
from ..buckets import Entry
from .reduction import ReductionOptions, RoundReduction


class Stage0Reduction(RoundReduction):
    """A round all-reduces and ends in ``param.grad``. The slots take their parts from there when they are needed."""

    def __init__(self, options: ReductionOptions, state: TrainableState, window: GradientWindow) -> None:
        super().__init__(options._replace(reduce_scatter=False), state, window)
        self._reduced: dict[Entry, torch.Tensor] = {}
        """Averages wait here until the round ends, or a late gradient would take them into another reduction."""
        self._averaged = False
        self._term = options.divisor / dist.get_world_size(options.group)
        """What makes an averaged gradient one rank's term of the sum again."""

    def has_local_gradients(self) -> bool:
        return self._window.unreduced if self._averaged else super().has_local_gradients()

    def before_backward(self) -> None:
        """The window goes on after a round, so make the ranks' equal gradients terms of a sum again."""
        super().before_backward()
        for param in self.local.entries if self._averaged and self._term != 1 else ():
            if param.grad is not None:
                param.grad.mul_(self._term)
        self._averaged = False

    def finish(self) -> None:
        if self.in_round:
            super().finish()
            self._hand_back()
            self._averaged = True

    def abandon(self) -> None:
        super().abandon()
        self._hand_back()

    def discard(self, params: Collection[nn.Parameter] | None = None) -> None:
        super().discard(params)
        self._averaged &= params is not None

    @torch.no_grad()
    def fill_slots(self) -> None:
        from_grad = [e for e in self.local.entries.values() if self._averaged and e.param.grad is not None]
        for entry in from_grad:
            assert entry.param.grad is not None
            self._state.set_gradient(entry.shard, entry.param.grad.reshape(-1)[entry.shard.start : entry.shard.stop])
        super().fill_slots()
        self._state.forget_gradients(entry.param for entry in from_grad)  # the script may yet clear them

    def held(self) -> HeldGradients:
        scales = self._averaged and self._term != 1
        return HeldGradients(
            (), {param: own * self._term if scales else own for param, own in self._local_parts().items()}
        )

    def restore(self, shard: Shard, reduced: torch.Tensor | None, local: torch.Tensor | None) -> None:
        if reduced is not None:
            whole = all_gather_shards(reduced, shard.param.shape, self._options.group).reshape(-1)
            self.local.put(
                shard.param, self.local.entries[shard.param].trainable_part(whole) * self._term, in_grad=True
            )
            self._window.hold_unreduced()
        if local is not None:
            self.local.put(shard.param, local, in_grad=True)

    def _hold(self, param: nn.Parameter) -> None:
        """The gradient stays where it is."""

    def _store(self, entry: Entry, reduced: torch.Tensor, is_own: bool) -> None:
        reduced = reduced.to(entry.param.dtype)
        self._reduced[entry] = self._reduced[entry].add_(reduced) if entry in self._reduced else reduced

    @torch.no_grad()
    def _hand_back(self) -> None:
        while self._reduced:
            entry, flat = self._reduced.popitem()
            param = entry.param
            if entry.packed:
                flat = entry.padded(flat)
            elif entry.table is not None:
                ops.mask(flat, entry.table)
            param.grad = flat.view_as(param) if param.grad is None else param.grad + flat.view_as(param)
