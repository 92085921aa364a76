"""How tensors are put together for one collective. Every rank works out the same buckets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import deepspeed.comm
import numpy as np
import torch
from torch import nn

from .. import ops
from ..distributed.collectives import Group
from ..selection import Part
from ..state.gradient_slots import is_packed, sent_part
from ..state.shard import Shard
from ..state.tables import shares_of, table_of

_MOST_ELEMENTS = 2**26


def capped(bucket_size: float) -> int:
    """In elements. A few buckets are alive at once, and DeepSpeed's default of 5e8 would make each a gigabyte."""
    return min(int(bucket_size), _MOST_ELEMENTS)


class Entry:
    """What is sent of one tensor: its packed part, or all of it if nearly all trains."""

    def __init__(self, shard: Shard, part: Part) -> None:
        self.shard, self.param, self.part = shard, shard.param, part
        self.packed = is_packed(part)
        self.table = None if part.is_whole else table_of(part)
        """Where the part lies in the whole tensor, unless it is all of it."""
        sent = sent_part(part)
        self.numel, self.own_table, self.own = sent.numel, shard.table(sent), shard.stretch_of(sent)
        ranks = shard.partition.world_size
        self.shares = shares_of(part, ranks) if self.packed else np.full(ranks, shard.size)
        """The elements of each rank. A tensor that is sent whole has its padding."""
        self.is_even = bool((self.shares == self.shares[0]).all())
        self.is_lopsided = self.packed and _is_lopsided(self.shares)

    @cached_property
    def of_other_ranks(self) -> list[tuple[slice, ops.Table]]:
        """The packed elements before and after this rank's, and where they lie in the whole tensor."""
        assert self.table is not None
        stretches = [slice(0, self.own.start), slice(self.own.stop, self.numel)]
        return [(own, self.table.cut(own.start, own.stop)) for own in stretches if own.start < own.stop]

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


def _is_lopsided(shares: np.ndarray) -> bool:
    """Whether padding all shares to the largest doubles their size, which is what an all-reduce costs."""
    return bool(len(shares) * shares.max() >= 2 * shares.sum())


class Bucket:
    """The layout of a matrix that holds several entries.

    If the bucket is ``by_rank``, row r holds rank r's elements, padded to the longest row, as a reduce-scatter and an
    all-gather need. Otherwise it has one row and is all-reduced. That sends less if a few ranks have all the elements,
    as the last rank has all rows of new tokens.
    """

    def __init__(self, dtype: torch.dtype, entries: list[Entry], by_rank: bool) -> None:
        self.dtype, self.entries, self.numel = dtype, entries, sum(entry.numel for entry in entries)
        lengths = np.sum([entry.shares for entry in entries], axis=0)
        self.by_rank = by_rank and not (entries[0].is_lopsided and _is_lopsided(lengths))
        self.shape = (len(lengths), int(lengths.max())) if self.by_rank else (1, self.numel)
        rank = entries[0].shard.partition.rank if self.by_rank else 0
        self._own: dict[Entry, slice] = {}
        self._tables: dict[Entry, ops.Table] = {}
        starts = np.zeros(self.shape[0], dtype=np.int64)
        # Entries with equal shares come first, where they are a block of columns and need no kernel.
        for entry in sorted(entries, key=lambda entry: not entry.is_even):
            shares = entry.shares if self.by_rank else np.array([entry.numel])
            self._own[entry] = slice(int(starts[rank]), int(starts[rank] + shares[rank]))
            if self.by_rank and not entry.is_even:
                self._tables[entry] = ops.RunTable(
                    np.stack([starts + np.arange(len(starts)) * self.shape[1], shares], 1)
                )
            starts += shares

    def filled(self, values_of: Callable[[Entry], torch.Tensor | None], device: torch.device) -> torch.Tensor:
        """Returns the matrix of the entries' flat values, with zeros for None. The values may be overwritten."""
        allocate = torch.zeros if self._tables else torch.empty
        matrix = None
        for entry in self.entries:
            values = values_of(entry)
            if values is not None and len(self.entries) == 1 and len(values) == self.shape[0] * self.shape[1]:
                return values.to(self.dtype).view(self.shape)  # a large tensor needs no copy
            matrix = allocate(self.shape, dtype=self.dtype, device=device) if matrix is None else matrix
            if entry not in self._tables:
                _to_columns(matrix.new_empty(0) if values is None else values, matrix[:, self._own[entry]])
            elif values is not None:
                ops.scatter(values, self._tables[entry], matrix.view(-1))
        assert matrix is not None
        return matrix

    def read(self, matrix: torch.Tensor, entry: Entry, flat: torch.Tensor) -> None:
        """Copies all ranks' elements of an entry to ``flat``."""
        if entry in self._tables:
            ops.gather(matrix.view(-1), self._tables[entry], flat)
        else:
            _from_columns(matrix[:, self._own[entry]], flat)

    def pieces(self, row: torch.Tensor) -> Iterator[tuple[Entry, torch.Tensor]]:
        """Divides this rank's row, or the only one, among the entries."""
        return ((entry, row[self._own[entry]]) for entry in self.entries)


def fill_buckets(
    entries: Iterable[Entry], size: int, dtype_of: Callable[[nn.Parameter], torch.dtype], by_rank: bool
) -> list[Bucket]:
    """In the order of their last entries. Only a bucket of one entry has more than ``size`` elements."""
    filling: dict[tuple[torch.dtype, bool], list[Entry]] = {}
    room: dict[tuple[torch.dtype, bool], int] = {}
    buckets: dict[Entry, list[Entry]] = {}  # each by its first entry
    for entry in entries:
        kind = (dtype_of(entry.param), by_rank and entry.is_lopsided)
        if kind not in filling or entry.numel > room[kind]:
            filling[kind], room[kind] = [], size
        members = filling[kind]
        members.append(entry)
        room[kind] -= entry.numel
        buckets[members[0]] = buckets.pop(members[0], members)
    return [Bucket(dtype_of(first.param), members, by_rank) for first, members in buckets.items()]


def start_reduction(matrix: torch.Tensor, by_rank: bool, group: Group, async_op: bool) -> tuple[torch.Tensor, Any]:
    """Sums a bucket's matrix over the ranks. Returns this rank's row or the only one, and the work to wait for."""
    if not by_rank:
        return matrix[0], deepspeed.comm.all_reduce(matrix[0], group=group, async_op=async_op)
    result = torch.empty_like(matrix[0])
    return result, deepspeed.comm.reduce_scatter_fn(result, matrix.view(-1), group=group, async_op=async_op)


def _to_columns(flat: torch.Tensor, columns: torch.Tensor) -> None:
    """Copy row by row, and pad with zeros."""
    full, rest = divmod(len(flat), columns.shape[1])
    columns[:full].copy_(flat[: len(flat) - rest].view(full, columns.shape[1]))
    if full < len(columns):
        columns[full:].zero_()
        columns[full, :rest].copy_(flat[len(flat) - rest :])


def _from_columns(columns: torch.Tensor, flat: torch.Tensor) -> None:
    full, rest = divmod(len(flat), columns.shape[1])
    flat[: len(flat) - rest].view(full, columns.shape[1]).copy_(columns[:full])
    if rest:
        flat[-rest:].copy_(columns[full, :rest])
