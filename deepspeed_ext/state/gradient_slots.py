"""The flat buffers that hold this rank's gradients. See Note [Vocabulary]."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

import torch

from .. import compat, ops
from ..selection import Part
from .cohort import PartsByShard, Piece
from .memory import StateMemory
from .shard import Shard
from .tables import pack

# The norm is taken in double precision, as in DeepSpeed. These bound the upcast copy; on the host it stays in cache.
_NORM_CHUNK_HOST = 1 << 18
_NORM_CHUNK_DEVICE = 1 << 24


class GradientSlots:
    """Owns one slot for each trainable tensor, in one buffer for each dtype. The backend fills them.

    Unless nearly all of a tensor trains, its slot is *packed*: it holds only this rank's trainable elements. Any
    other slot is laid out like the shard.
    """

    def __init__(self, memory: StateMemory, dtype_of: Callable[[torch.nn.Parameter], torch.dtype]) -> None:
        self._memory = memory
        self._dtype_of = dtype_of
        self._masks: dict[Shard, ops.Table] = {}
        self.buffers: dict[torch.dtype, torch.Tensor] = {}
        self.by_shard: dict[Shard, torch.Tensor] = {}
        self.packed: dict[Shard, Piece] = {}
        self.written: set[Shard] = set()
        """The slots that hold a gradient of this window. The others may hold anything."""
        self._tables: WeakKeyDictionary[ops.Table, ops.Table] = WeakKeyDictionary()

    def __getitem__(self, shard: Shard) -> torch.Tensor:
        return self.by_shard[shard]

    def lay_out(self, parts: PartsByShard) -> None:
        """Make slots for exactly these parts. A slot that is laid out as before keeps its gradient; others get zeros.

        Padding stays zero, because nothing writes to it. If an allocation fails, the old slots are still there.
        """
        by_dtype: dict[torch.dtype, list[Shard]] = defaultdict(list)
        for shard in parts:
            by_dtype[self._dtype_of(shard.param)].append(shard)
        slots: dict[Shard, torch.Tensor] = {}
        buffers = {}
        packed = {s: Piece(s, part, s.table(part), 0) for s, part in parts.items() if is_packed(part)}
        masks = {s: s.table(part) for s, part in parts.items() if s not in packed and not part.is_whole}
        try:
            for dtype, shards in by_dtype.items():
                sizes = [packed[shard].table.numel if shard in packed else shard.size for shard in shards]
                buffers[dtype] = self._memory.empty(sum(sizes), dtype)
                slots.update(zip(shards, buffers[dtype].zero_().split(sizes), strict=True))
        except BaseException:
            for buffer in buffers.values():
                self._memory.release(buffer)
            raise
        for shard in slots.keys() & self.by_shard.keys():
            if getattr(packed.get(shard), "part", None) == getattr(self.packed.get(shard), "part", None):
                slots[shard].copy_(self[shard])
        self.clear()
        self.buffers, self.by_shard, self.packed, self._masks = buffers, slots, packed, masks

    def clear(self) -> None:
        for buffer in self.buffers.values():
            self._memory.release(buffer)
        self.buffers, self.by_shard, self.packed, self._masks = {}, {}, {}, {}
        self._tables.clear()

    def table_of(self, piece: Piece) -> ops.Table:
        """Where a piece of an active cohort lies in its slot."""
        if piece.shard not in self.packed:
            return piece.table
        if piece.table not in self._tables:
            self._tables[piece.table] = self.packed[piece.shard].locate(piece.part)
        return self._tables[piece.table]

    def read(self, shard: Shard, part: Part, device: torch.device | str) -> torch.Tensor:
        """An fp32 copy that is laid out like the shard, with zeros outside the trainable ``part``."""
        gradient = self[shard].to(device, torch.float32, copy=True)
        if shard in self.packed:
            packed, gradient = gradient, gradient.new_zeros(shard.size)
            ops.scatter(packed, self.packed[shard].table, gradient)
        elif not part.is_whole:
            ops.mask(gradient, shard.table(part))
        return gradient

    def norm_of(self, shard: Shard, part: Part) -> torch.Tensor:
        """The norm of this rank's share of the gradient of some trainable rows or columns."""
        table = self.packed[shard].locate(part) if shard in self.packed else shard.table(part)
        ops.gather(self[shard], table, values := self[shard].new_empty(table.numel))
        return norm(values)

    def add(self, shard: Shard, gradient: torch.Tensor) -> torch.Tensor:
        """Add a reduced gradient, laid out like the slot, to the window's. Returns the sum on the gradient's device."""
        slot, adds = self[shard][: len(gradient)], shard in self.written
        self.written.add(shard)
        if slot.device == gradient.device:
            return slot.add_(gradient.to(slot.dtype)) if adds else slot.copy_(gradient)
        total = gradient.to(slot.dtype)
        if adds:
            total = slot.to(gradient.device, non_blocking=True).add_(total)
        slot.copy_(total, non_blocking=True)
        return total

    def forget(self, shards: Iterable[Shard] | None) -> None:
        """The slots of these shards, or all slots, count as empty from now on."""
        self.written = set() if shards is None else self.written.difference(shards)

    def fill_unwritten(self) -> set[Shard]:
        """Gives a zero gradient to each slot that has got none in this window, and returns their shards."""
        unwritten = self.by_shard.keys() - self.written
        for shard in unwritten:
            self[shard].zero_()
        self.written |= unwritten
        return unwritten

    def write(self, shard: Shard, gradient: torch.Tensor) -> None:
        """Replace the window's gradient by one that is laid out like the shard."""
        self.written.add(shard)
        if shard in self.packed:
            pack(gradient, self.packed[shard].table, self[shard])
        else:
            real = shard.stop - shard.start
            self[shard][:real].copy_(gradient[:real])

    def mask(self) -> None:
        """Zero the gradient of frozen elements, so that the norm, clipping and overflow see only what trains."""
        for shard, table in self._masks.items():
            ops.mask(self[shard], table)


def is_packed(part: Part) -> bool:
    """Packing takes a copy, which is not worth while if the whole tensor is at most a fifth larger."""
    return not part.is_whole and 6 * part.numel < 5 * math.prod(part.shape)


def sent_part(part: Part) -> Part:
    """What the ranks reduce of a tensor's gradient when ``part`` trains."""
    return part if is_packed(part) else Part.whole(part.shape)


def norm(flat: torch.Tensor) -> torch.Tensor:
    parts = flat.split(_NORM_CHUNK_HOST if flat.is_cpu else _NORM_CHUNK_DEVICE)
    return joint_norm([torch.linalg.vector_norm(part, dtype=compat.norm_dtype()) for part in parts])


def joint_norm(norms: list[torch.Tensor]) -> torch.Tensor:
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
