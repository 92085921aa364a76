"""The flat buffers that hold this rank's gradients. See Note [Vocabulary]."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

from .. import compat, ops
from .cohort import RowsByShard
from .memory import StateMemory
from .shard import Shard

# The norm is taken in double precision, as in DeepSpeed. These bound the upcast copy; on the host it stays in cache.
_NORM_CHUNK_HOST = 1 << 18
_NORM_CHUNK_DEVICE = 1 << 24


class GradientSlots:
    """Owns one slot for each trainable tensor, in one buffer for each dtype. The backend fills them."""

    def __init__(self, memory: StateMemory, dtype_of: Callable[[torch.nn.Parameter], torch.dtype]) -> None:
        self._memory = memory
        self._dtype_of = dtype_of
        self._masks: dict[torch.dtype, ops.RunTable] = {}
        self.buffers: dict[torch.dtype, torch.Tensor] = {}
        self.by_shard: dict[Shard, torch.Tensor] = {}

    def __getitem__(self, shard: Shard) -> torch.Tensor:
        return self.by_shard[shard]

    def lay_out(self, rows: RowsByShard) -> None:
        """Make slots for exactly these tensors. A tensor that has one keeps its gradient, and any other gets zeros.

        Padding stays zero, because nothing writes to it. If an allocation fails, the old slots are still there.
        """
        by_dtype: dict[torch.dtype, list[Shard]] = defaultdict(list)
        for shard in rows:
            by_dtype[self._dtype_of(shard.param)].append(shard)
        slots: dict[Shard, torch.Tensor] = {}
        buffers, masks = {}, {}
        try:
            for dtype, shards in by_dtype.items():
                sizes = [shard.size for shard in shards]
                buffers[dtype] = self._memory.empty(sum(sizes), dtype)
                slots.update(zip(shards, buffers[dtype].zero_().split(sizes), strict=True))
                if any(rows[shard] != shard.info.all_rows for shard in shards):
                    starts = zip(shards, np.cumsum([0, *sizes[:-1]]), strict=True)
                    runs = [shard.table(rows[shard]).runs + np.array([start, 0]) for shard, start in starts]
                    masks[dtype] = ops.RunTable(np.concatenate(runs))
        except BaseException:
            for buffer in buffers.values():
                self._memory.release(buffer)
            raise
        for shard in slots.keys() & self.by_shard.keys():
            slots[shard].copy_(self[shard])
        self.clear()
        self.buffers, self.by_shard, self._masks = buffers, slots, masks

    def clear(self) -> None:
        for buffer in self.buffers.values():
            self._memory.release(buffer)
        self.buffers, self.by_shard, self._masks = {}, {}, {}

    def mask(self) -> None:
        """Zero the gradient of frozen rows, so that the norm, clipping and overflow see only what trains."""
        for dtype, table in self._masks.items():
            ops.mask(self.buffers[dtype], table)


def squared_norm(flat: torch.Tensor) -> torch.Tensor:
    parts = flat.split(_NORM_CHUNK_HOST if flat.is_cpu else _NORM_CHUNK_DEVICE)
    return torch.stack([torch.linalg.vector_norm(part, dtype=compat.norm_dtype()) for part in parts]).square().sum()
