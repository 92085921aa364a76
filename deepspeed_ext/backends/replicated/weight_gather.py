"""Gives every rank the weights that the others have written to their shards."""

from __future__ import annotations

import math
from collections.abc import Iterable

import deepspeed.comm
import torch
import torch.distributed as dist

from ... import ops
from ...compat import current_device
from ...distributed.collectives import Group, is_alone
from .buckets import Bucket, Entry, fill_buckets, from_columns
from .shard import flat_weights


class WeightGather:
    """The constructor allocates, so that the ranks can confirm that it has worked before they call ``run``."""

    def __init__(self, entries: Iterable[Entry], group: Group, bucket_size: int) -> None:
        self._group = group
        sent = () if is_alone(group) else (entry for entry in entries if entry.numel)
        self._buckets = fill_buckets(sent, bucket_size, lambda param: param.dtype, by_rank=True)
        size = max(map(_bytes_of, self._buckets), default=0)
        self._buffer = torch.empty(size, dtype=torch.uint8, device=current_device())

    def run(self) -> None:
        """Call it on every rank. The weights travel as bytes, so every dtype and bit pattern arrives unchanged."""
        for bucket in self._buckets:
            (self._gather_shards if bucket.by_rank else self._gather_rows)(bucket, self._buffer[: _bytes_of(bucket)])

    def _gather_shards(self, bucket: Bucket, data: torch.Tensor) -> None:
        matrix, rank = data.view(bucket.dtype).view(bucket.shape), dist.get_rank(self._group)
        for entry, columns in bucket.columns(matrix[rank]):
            columns[: entry.own_table.numel].copy_(entry.shard.weights)
        deepspeed.comm.allgather_fn(data, matrix[rank].view(torch.uint8), group=self._group)
        for entry, columns in bucket.columns(matrix):
            from_columns(columns, flat_weights(entry.param))

    def _gather_rows(self, bucket: Bucket, data: torch.Tensor) -> None:
        """Each byte is zero on all ranks but one, so the sum is that rank's."""
        packed = data.zero_().view(bucket.dtype)
        for entry, part in bucket.columns(packed):
            ops.gather(entry.shard.weights, entry.own_table, part[entry.own])
        deepspeed.comm.all_reduce(data, group=self._group)
        for entry, part in bucket.columns(packed):
            assert entry.table is not None
            ops.scatter(part, entry.table, flat_weights(entry.param))


def _bytes_of(bucket: Bucket) -> int:
    return math.prod(bucket.shape) * bucket.dtype.itemsize
