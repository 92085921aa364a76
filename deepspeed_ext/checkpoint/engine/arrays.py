"""Copies between shards and a checkpoint's arrays, in chunks of bounded size."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ... import ops
from ...ops.functional import newest_values
from ...selection import Part
from ...state.shard import Shard
from ..format.array import Array
from ..format.dtypes import convert
from ..format.schema import MASTER, WEIGHT, array_key


class Packed:
    """Addresses a table's elements of a flat tensor as if they lay end to end. Without a table, it has all of them."""

    def __init__(self, flat: torch.Tensor, table: ops.Table | None = None) -> None:
        self._flat, self._table = flat.detach(), ops.RunTable([(0, len(flat))]) if table is None else table
        self.count = self._table.numel

    def get(self, start: int, stop: int) -> torch.Tensor:
        if ops.is_contiguous(self._table):
            return self._flat.narrow(0, self._table.begin + start, stop - start)
        packed = self._flat.new_empty(stop - start)
        ops.gather(self._flat, self._table.cut(start, stop), packed)
        return packed

    def fill(self, chunks: Iterable[tuple[int, torch.Tensor]]) -> None:
        # The copies block, because the next chunk is read into the same memory.
        for offset, chunk in chunks:
            if ops.is_contiguous(self._table):
                self.get(offset, offset + len(chunk)).copy_(chunk)
            else:
                ops.scatter(chunk.to(self._flat.device), self._table.cut(offset, offset + len(chunk)), self._flat)


def unpadded(shard: Shard) -> torch.Tensor:
    return shard.weights.detach()[: shard.stop - shard.start]


def weight_array(shard: Shard, part: Part, dtype: torch.dtype) -> Array:
    if part.is_whole and dtype == shard.weights.dtype:
        return Array.of(array_key(WEIGHT, shard.name, part), unpadded(shard))
    packed = Packed(shard.weights, shard.table(part))

    def fetch(start: int, stop: int) -> torch.Tensor:
        return convert(packed.get(start, stop), dtype, shard.name)

    return Array(array_key(WEIGHT, shard.name, part), dtype, packed.count, shard.weights.device, fetch)


def edited_master_array(shard: Shard, part: Part, master: torch.Tensor) -> Array:
    """Returns the master with the script's edits to its weights applied, without changing the live master."""
    packed = Packed(shard.weights, shard.table(part))

    def fetch(start: int, stop: int) -> torch.Tensor:
        own, weights = master[start:stop], packed.get(start, stop).to(master.device)
        return weights if weights.dtype == own.dtype else newest_values(own, weights)

    return Array(array_key(MASTER, shard.name, part), master.dtype, len(master), master.device, fetch)


def round_again(shard: Shard, part: Part, masters: Packed, saved_dtype: torch.dtype) -> None:
    """Rounds weights that were saved in another 16-bit dtype afresh from their masters, unless they were edited."""
    if saved_dtype in (shard.weights.dtype, torch.float32) or not masters.count:
        return
    packed = Packed(shard.weights, shard.table(part))
    master = masters.get(0, masters.count)
    weights = packed.get(0, masters.count).to(master.device)
    unedited = master.to(saved_dtype).to(weights.dtype) == weights
    packed.fill([(0, torch.where(unedited, master.to(weights.dtype), weights))])
