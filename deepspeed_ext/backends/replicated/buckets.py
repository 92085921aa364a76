"""How tensors are put together for one collective. Every rank works out the same buckets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from ... import ops
from ...selection import Part
from ...state.gradient_slots import is_packed, sent_part
from ...state.shard import Shard

_MOST_ELEMENTS = 2**26


def capped(bucket_size: float) -> int:
    """In elements. A few buckets are alive at once, and DeepSpeed's default of 5e8 would make each a gigabyte."""
    return min(int(bucket_size), _MOST_ELEMENTS)


class Entry:
    """What is sent of one tensor: all of it, or its packed part if that is at most half."""

    def __init__(self, shard: Shard, part: Part) -> None:
        self.shard, self.param, self.part = shard, shard.param, part
        self.packed = is_packed(part)
        self.table = None if part.is_whole else ops.RunTable(part.runs())
        """Where the part lies in the whole tensor, unless it is all of it."""
        sent = sent_part(part)
        self.numel, self.own_table, self.own = sent.numel, shard.table(sent), shard.stretch_of(sent)

    def trainable_part(self, whole: torch.Tensor) -> torch.Tensor:
        """Packs the trainable elements of a flat tensor."""
        if self.table is None:
            return whole
        ops.gather(whole, self.table, packed := whole.new_empty(self.table.numel))
        return packed

    def padded(self, packed: torch.Tensor) -> torch.Tensor:
        """The reverse of ``trainable_part``, with zeros for the frozen elements."""
        if self.table is None:
            return packed
        ops.scatter(packed, self.table, whole := packed.new_zeros(self.shard.info.numel))
        return whole


@dataclass
class Bucket:
    """A matrix in which each entry has some columns.

    If it is ``by_rank``, row r holds rank r's shards, as a reduce-scatter and an all-gather need. Otherwise it has one
    row and is all-reduced. That suits packed parts, of which the ranks hold very unequal shares.
    """

    dtype: torch.dtype
    by_rank: bool
    entries: list[Entry] = field(default_factory=list)
    numel: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.entries[0].shard.partition.world_size if self.by_rank else 1, sum(self._widths)

    def columns(self, matrix: torch.Tensor) -> Iterator[tuple[Entry, torch.Tensor]]:
        return zip(self.entries, matrix.split(self._widths, dim=-1), strict=True)

    @property
    def _widths(self) -> list[int]:
        return [entry.shard.size if self.by_rank else entry.numel for entry in self.entries]


def fill_buckets(
    entries: Iterable[Entry], size: int, dtype_of: Callable[[nn.Parameter], torch.dtype], by_rank: bool
) -> list[Bucket]:
    """In the order of their last entries. Only a bucket of one entry has more than ``size`` elements."""
    filling: dict[tuple[torch.dtype, bool], Bucket] = {}
    buckets: dict[int, Bucket] = {}
    for entry in entries:
        kind = (dtype_of(entry.param), by_rank and not entry.packed)
        if kind not in filling or filling[kind].numel + entry.numel > size:
            filling[kind] = Bucket(*kind)
        bucket = filling[kind]
        bucket.entries.append(entry)
        bucket.numel += entry.numel
        buckets[id(bucket)] = buckets.pop(id(bucket), bucket)
    return list(buckets.values())


def to_columns(flat: torch.Tensor, columns: torch.Tensor) -> None:
    """Copy row by row, and pad with zeros."""
    full, rest = divmod(len(flat), columns.shape[1])
    columns[:full].copy_(flat[: len(flat) - rest].view(full, columns.shape[1]))
    if full < len(columns):
        columns[full:].zero_()
        columns[full, :rest].copy_(flat[len(flat) - rest :])


def from_columns(columns: torch.Tensor, flat: torch.Tensor) -> None:
    full, rest = divmod(len(flat), columns.shape[1])
    flat[: len(flat) - rest].view(full, columns.shape[1]).copy_(columns[:full])
    if rest:
        flat[-rest:].copy_(columns[full, :rest])
