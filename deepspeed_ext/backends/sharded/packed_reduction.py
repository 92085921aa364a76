"""Reduces the gradients of a tensor's trainable rows or columns, and no others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from ... import compat
from ...state.gradient_slots import GradientSlots
from ...state.shard import Shard
from ..buckets import Bucket, Entry, capped, fill_buckets, start_reduction
from .collective_log import CollectiveLog

Store = Callable[[Shard, torch.Tensor], None]
"""Adds this rank's share of a reduced gradient to its slot."""


class PackedReduction:
    """Owns the packed gradients that wait to be reduced, for the tensors whose slots are packed."""

    def __init__(self, zero: compat.Stage3Optimizer, log: CollectiveLog, store: Store) -> None:
        self._store = store
        self._zero = zero
        self._log = log
        self.computed: dict[nn.Parameter, torch.Tensor] = {}
        """Packed gradients that backward has worked out in place of ``param.grad``."""
        self._waiting: dict[Entry, torch.Tensor] = {}
        self._elements = 0
        self.follow(None)

    def follow(self, slots: GradientSlots | None) -> None:
        self.entries = {shard.param: Entry(shard, piece.part) for shard, piece in slots.packed.items()} if slots else {}
        # Gradients arrive in the same order in most steps, and a bucket's tables are costly to copy to a device.
        self._buckets_of = functools.lru_cache(maxsize=len(self.entries))(self._lay_out)

    def add_computed(self, param: nn.Parameter, gradient: torch.Tensor) -> None:
        packed = gradient.detach().to(param.dtype).reshape(-1)
        self.computed[param] = self.computed[param] + packed if param in self.computed else packed

    @torch.no_grad()
    def queue(self, param: nn.Parameter) -> None:
        """Puts the parameter's packed gradient into the bucket, and frees ``param.grad`` at once."""
        entry, limit = self.entries[param], capped(compat.reduce_bucket_size(self._zero))
        if param.grad is not None:
            self.add_computed(param, entry.trainable_part(param.grad.reshape(-1)))
            param.grad = None
        if entry in self._waiting or self._elements + entry.numel > limit:
            self.reduce()
        self._waiting[entry] = self.computed.pop(param)
        self._elements += entry.numel

    @torch.no_grad()
    def reduce(self) -> None:
        zero, waiting, self._waiting, self._elements = self._zero, self._waiting, {}, 0
        for bucket in self._buckets_of(tuple(waiting)) if waiting else ():
            matrix = bucket.filled(waiting.pop, compat.current_device())
            with compat.on_reduce_stream(zero, matrix):
                matrix.div_(compat.gradient_divisor(zero))  # first, so that a 16-bit sum does not overflow
                row, _ = start_reduction(matrix, bucket.by_rank, zero.dp_process_group, async_op=False)
                self._log.count_collective()
                for entry, reduced in bucket.pieces(row):
                    self._store(entry.shard, reduced if bucket.by_rank else reduced[entry.own])

    def discard(self) -> None:
        self.computed, self._waiting, self._elements = {}, {}, 0

    def _lay_out(self, entries: Sequence[Entry]) -> list[Bucket]:
        dtype_of, by_rank = partial(compat.communication_dtype, self._zero), self._zero.reduce_scatter
        return fill_buckets(entries, sum(entry.numel for entry in entries), dtype_of, by_rank)
