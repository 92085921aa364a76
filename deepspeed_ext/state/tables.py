"""The kernels' table for a part of a tensor, and copying with it between devices. See Note [Vocabulary]."""

from __future__ import annotations

import math
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from .. import ops
from ..distributed.shard_math import shard_size
from ..selection import Part

_periods: WeakValueDictionary[Part, ops.Period] = WeakValueDictionary()


def table_of(part: Part, start: int = 0, stop: int | None = None) -> ops.Table:
    """Where a part lies in the elements ``start`` to ``stop`` of its flattened tensor. By default that is all."""
    stop = math.prod(part.shape) if stop is None else stop
    if part.repeats == 1:
        edges = np.clip(np.array(part.indices.edges, dtype=np.int64) * part.width, start, stop).reshape(-1, 2)
        return ops.RunTable(np.stack([edges[:, 0] - start, edges[:, 1] - edges[:, 0]], axis=1))
    first, last = part.count_before([start, stop])
    return ops.StridedTable(_period_of(part), start, first, last - first) if first < last else ops.RunTable([])


def shares_of(part: Part, world_size: int) -> NDArray[np.int64]:
    """Counts the part's elements in each rank's shard."""
    size = shard_size(math.prod(part.shape), world_size)
    return np.diff(part.count_before([rank * size for rank in range(world_size + 1)]))


def _period_of(part: Part) -> ops.Period:
    """The tables of one part share their period, so that it is copied to a device once."""
    if (period := _periods.get(part)) is None:
        period = _periods[part] = ops.Period(part.listed(), part.length, part.width)
    return period


def pack(buffer: torch.Tensor, table: ops.Table, packed: torch.Tensor) -> None:
    """``ops.gather`` between any two devices. Only the packed elements cross, in the buffer's dtype."""
    if buffer.device == packed.device:
        ops.gather(buffer, table, packed)
    else:
        staged = buffer.new_empty(table.numel)
        ops.gather(buffer, table, staged)
        packed.copy_(staged.to(packed.device, non_blocking=not packed.is_cpu))


def unpack(packed: torch.Tensor, table: ops.Table, buffer: torch.Tensor) -> None:
    """``ops.scatter`` between any two devices. Synchronize before ``packed`` is written again on the host."""
    # A copy towards the host must block, because the scatter reads it at once.
    ops.scatter(packed.to(buffer.device, non_blocking=buffer.device.type != "cpu"), table, buffer)
