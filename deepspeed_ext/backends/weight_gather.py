"""Gives every rank's whole weights the elements that the other ranks have written to their shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

import deepspeed.comm
import torch
import torch.distributed as dist
from torch import nn

from .. import ops
from ..compat import current_device
from ..distributed.collectives import Group, is_alone
from ..state.shard import Shard
from ..state.tables import pack
from .buckets import Bucket, Entry, fill_buckets

WholeOf = Callable[[nn.Parameter], torch.Tensor | None]
"""Returns a parameter's whole weights as a flat view, or None if this rank has no copy to bring up to date."""

Masters = Mapping[Shard, torch.Tensor]
"""The masters that have just been written to these shards. Reading one is quicker than packing its columns again."""


class WeightGather:
    """Owns the buckets for one set of entries, and serves any number of steps."""

    def __init__(self, entries: Iterable[Entry], group: Group, bucket_size: int, whole_of: WholeOf) -> None:
        self._group, self._whole_of = group, whole_of
        sent = (entry for entry in entries if entry.numel)
        self.buckets = fill_buckets(sent, bucket_size, lambda param: param.dtype, by_rank=True)

    def prepare(self, masters: Masters | None = None) -> Callable[[], None]:
        """Allocates, so that the ranks can confirm that this has worked. Call the result on every rank."""
        size = max(map(_bytes_of, self.buckets), default=0)
        spare = max((e.numel * b.dtype.itemsize for b in self.buckets for e in b.entries if e.packed), default=0)
        buffer, scratch = (torch.empty(n, dtype=torch.uint8, device=current_device()) for n in (size, spare))

        def run() -> None:
            for bucket in self.buckets:
                self._write(bucket, self._exchange(bucket, buffer[: _bytes_of(bucket)], masters or {}), scratch)

        return run

    def _exchange(self, bucket: Bucket, data: torch.Tensor, masters: Masters) -> torch.Tensor:
        """The weights travel as bytes, so every dtype and bit pattern arrives unchanged."""
        matrix = (data if bucket.by_rank else data.zero_()).view(bucket.dtype).view(bucket.shape)
        row = matrix[dist.get_rank(self._group) if bucket.by_rank else 0]
        for entry, piece in bucket.pieces(row):
            own = piece[: entry.own_table.numel] if bucket.by_rank else piece[entry.own]
            if entry.packed and (master := masters.get(entry.shard)) is not None and master.device == own.device:
                own.copy_(master)
            else:
                pack(entry.shard.weights, entry.own_table, own)
        if is_alone(self._group):
            return matrix
        if bucket.by_rank:
            deepspeed.comm.allgather_fn(data, row.view(torch.uint8), group=self._group)
        else:  # each byte is zero on all ranks but one, so the sum is that rank's
            deepspeed.comm.all_reduce(data, group=self._group)
        return matrix

    def _write(self, bucket: Bucket, matrix: torch.Tensor, scratch: torch.Tensor) -> None:
        for entry in bucket.entries:
            if (whole := self._whole_of(entry.param)) is None:
                continue
            if entry.packed and entry.table is not None:
                bucket.read(matrix, entry, packed := scratch[: entry.numel * whole.itemsize].view(whole.dtype))
                # If the shard is a view of the whole weights, they have this rank's elements already.
                has_own = whole[entry.shard.start :].data_ptr() == entry.shard.weights.data_ptr()
                for stretch, table in entry.of_other_ranks if has_own else [(slice(None), entry.table)]:
                    ops.scatter(packed[stretch], table, whole)
            else:
                bucket.read(matrix, entry, whole)


def _bytes_of(bucket: Bucket) -> int:
    return math.prod(bucket.shape) * bucket.dtype.itemsize
