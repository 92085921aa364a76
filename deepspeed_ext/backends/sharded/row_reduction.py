"""Reduces the gradients of a tensor's trainable rows, and no others."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import deepspeed.comm
import torch
from torch import nn

from ... import compat, ops
from ...selection import Part
from ...state.gradient_slots import GradientSlots
from ...state.shard import Shard
from .collective_log import CollectiveLog


class _PackedPart(NamedTuple):
    shard: Shard
    part: Part
    table: ops.RunTable
    """Where the part lies in the whole tensor."""
    own: slice
    """This rank's elements among the packed ones."""


class RowReduction:
    """Owns the packed gradients that wait to be reduced, for the tensors whose slots are packed.

    Packed gradients are all-reduced. The rows of new tokens all lie on the last rank, so a reduce-scatter, which needs
    equal parts, would send their size once for every rank.
    """

    def __init__(self, zero: compat.Stage3Optimizer, log: CollectiveLog) -> None:
        self.computed: dict[nn.Parameter, torch.Tensor] = {}
        """Packed gradients that backward has worked out in place of ``param.grad``."""
        self._zero = zero
        self._log = log
        self._slots: GradientSlots | None = None
        self._layouts: dict[nn.Parameter, _PackedPart] = {}
        self._bucket: list[tuple[nn.Parameter, torch.Tensor]] = []
        self._elements = 0

    def __contains__(self, param: nn.Parameter) -> bool:
        return param in self._layouts

    @property
    def parts(self) -> dict[nn.Parameter, Part]:
        return {param: layout.part for param, layout in self._layouts.items()}

    def follow(self, slots: GradientSlots | None) -> None:
        self._slots, self._layouts = slots, {}
        for shard, piece in slots.packed.items() if slots else ():
            table, own = ops.RunTable(piece.part.runs()), shard.stretch_of(piece.part)
            self._layouts[shard.param] = _PackedPart(shard, piece.part, table, own)

    def add_computed(self, param: nn.Parameter, rows: torch.Tensor) -> None:
        packed = rows.detach().to(param.dtype).reshape(-1)
        self.computed[param] = self.computed[param] + packed if param in self.computed else packed

    @torch.no_grad()
    def queue(self, param: nn.Parameter) -> None:
        """Puts the parameter's packed gradient into the bucket, and frees ``param.grad`` at once."""
        if param.grad is not None:
            table = self._layouts[param].table
            packed = param.grad.new_empty(table.numel)
            ops.gather(param.grad.reshape(-1), table, packed)
            param.grad = None
            self.add_computed(param, packed)
        self._bucket.append((param, self.computed.pop(param)))
        self._elements += self._bucket[-1][1].numel()
        if self._elements >= compat.reduce_bucket_size(self._zero):
            self.reduce()

    @torch.no_grad()
    def reduce(self) -> None:
        by_dtype = defaultdict(list)
        for param, packed in self._bucket:
            by_dtype[compat.communication_dtype(self._zero, param)].append((param, packed))
        self._bucket, self._elements = [], 0
        for dtype, entries in by_dtype.items():
            flat = torch.cat([packed.to(dtype) for _, packed in entries])
            with compat.on_reduce_stream(self._zero, flat):
                flat.div_(compat.gradient_divisor(self._zero))  # first, so that a 16-bit sum does not overflow
                deepspeed.comm.all_reduce(flat, group=self._zero.dp_process_group)
                self._log.count_collective()
                for (param, _), reduced in zip(entries, flat.split([len(p) for _, p in entries]), strict=True):
                    self._store(param, reduced)

    def discard(self) -> None:
        self.computed, self._bucket, self._elements = {}, [], 0

    def _store(self, param: nn.Parameter, reduced: torch.Tensor) -> None:
        assert self._slots
        shard, _, _, own = self._layouts[param]
        self._slots.add(shard, reduced[own])
