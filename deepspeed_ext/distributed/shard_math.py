"""How a tensor is sharded: it is flattened, and rank r holds elements r*n to (r+1)*n. The tail is padded with zeros."""

from __future__ import annotations

import torch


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
