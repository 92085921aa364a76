"""Copies between shards and a checkpoint's arrays, in chunks of bounded size."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from ... import ops
from ...ops.functional import newest_values
from ...selection import Part
from ...state.runs import cut_runs
from ...state.shard import Shard
from ..format.array import Array
from ..format.dtypes import convert
from ..format.schema import MASTER, WEIGHT, array_key


class PackedRuns:
    """Addresses the runs of a flat tensor as if they lay end to end. Without a table, the whole tensor is one run."""

    def __init__(self, flat: torch.Tensor, table: ops.RunTable | None = None) -> None:
        table = ops.RunTable([(0, len(flat))]) if table is None else table
        self._flat = flat.detach()
        self.count = table.numel
        self._runs = table.runs
        self._ends = np.cumsum(table.runs[:, 1])

    def get(self, start: int, stop: int) -> torch.Tensor:
        if len(self._runs) == 1:
            return self._flat.narrow(0, int(self._runs[0, 0]) + start, stop - start)
        packed = self._flat.new_empty(stop - start)
        ops.gather(self._flat, self._table(start, stop), packed)
        return packed

    def fill(self, chunks: Iterable[tuple[int, torch.Tensor]]) -> None:
        # The copies block, because the next chunk is read into the same memory.
        for offset, chunk in chunks:
            if len(self._runs) == 1:
                self.get(offset, offset + len(chunk)).copy_(chunk)
            else:
                ops.scatter(chunk.to(self._flat.device), self._table(offset, offset + len(chunk)), self._flat)

    def _table(self, start: int, stop: int) -> ops.RunTable:
        return ops.RunTable(cut_runs(self._runs, self._ends, start, stop))


def unpadded(shard: Shard) -> torch.Tensor:
    return shard.weights.detach()[: shard.stop - shard.start]


def weight_array(shard: Shard, part: Part, dtype: torch.dtype) -> Array:
    if part.is_whole and dtype == shard.weights.dtype:
        return Array.of(array_key(WEIGHT, shard.name, part), unpadded(shard))
    packed = PackedRuns(shard.weights, shard.table(part))

    def fetch(start: int, stop: int) -> torch.Tensor:
        return convert(packed.get(start, stop), dtype, shard.name)

    return Array(array_key(WEIGHT, shard.name, part), dtype, packed.count, shard.weights.device, fetch)


def edited_master_array(shard: Shard, part: Part, master: torch.Tensor) -> Array:
    """Returns the master with the script's edits to its weights applied, without changing the live master."""
    packed = PackedRuns(shard.weights, shard.table(part))

    def fetch(start: int, stop: int) -> torch.Tensor:
        own, weights = master[start:stop], packed.get(start, stop).to(master.device)
        return weights if weights.dtype == own.dtype else newest_values(own, weights)

    return Array(array_key(MASTER, shard.name, part), master.dtype, len(master), master.device, fetch)


def round_again(shard: Shard, part: Part, masters: PackedRuns, saved_dtype: torch.dtype) -> None:
    """Rounds weights that were saved in another 16-bit dtype afresh from their masters, unless they were edited."""
    if saved_dtype in (shard.weights.dtype, torch.float32) or not masters.count:
        return
    packed = PackedRuns(shard.weights, shard.table(part))
    master = masters.get(0, masters.count)
    weights = packed.get(0, masters.count).to(master.device)
    unedited = master.to(saved_dtype).to(weights.dtype) == weights
    packed.fill([(0, torch.where(unedited, master.to(weights.dtype), weights))])
