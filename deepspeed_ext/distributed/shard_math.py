"""How a tensor is sharded: it is flattened, and rank r holds elements r*n to (r+1)*n. The tail is padded with zeros."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist


class Partition(NamedTuple):
    """The ranks over which a tensor is sharded, and this rank's place among them."""

    rank: int
    world_size: int
    group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> Partition:
        return cls(dist.get_rank(group), dist.get_world_size(group), group)


def shard_size(numel: int, world_size: int) -> int:
    """The elements of a shard, with its padding."""
    return -(-numel // world_size)


def shard_of(whole: torch.Tensor, rank: int, world_size: int) -> torch.Tensor:
    """A copy of one rank's shard."""
    size = shard_size(whole.numel(), world_size)
    values = whole.detach().reshape(-1)[rank * size : (rank + 1) * size]
    shard = values.new_zeros(size)
    shard[: values.numel()] = values
    return shard
