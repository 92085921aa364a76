"""The parameters that are still all-gathered when a step begins.

DeepSpeed releases them all and gathers the persistent ones again, one collective each. A frozen one has not changed, so
we keep it, unless some rank has written straight to its shard, as code for moving averages does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable

import torch

from .. import compat
from ..state.shard import Shard


class ResidentParameters:
    """Sorts the gathered parameters into those that a step must release and those that it may keep."""

    def __init__(self, zero: compat.Stage3Optimizer, shards: Iterable[Shard], trainable: Container[str]) -> None:
        compat.finish_prefetches(zero)
        self._keepable: list[Shard] = []
        self._others: list[Shard] = []
        for shard in shards:
            compat.forget_users(shard.param)
            if not compat.is_released(shard.param):
                keepable = compat.is_persistent(shard.param) and shard.name not in trainable
                (self._keepable if keepable else self._others).append(shard)

    def stale(self, device: torch.device) -> torch.Tensor:
        """Whether a frozen copy differs from this rank's shard, as a scalar that can travel with the norm."""
        by_device = defaultdict(list)
        for shard in self._keepable:
            by_device[shard.weights.device].append(shard)
        stale = torch.zeros((), dtype=torch.bool, device=device)
        for shards in by_device.values():
            copies = torch.cat([shard.param.data.reshape(-1)[shard.start : shard.stop] for shard in shards])
            weights = torch.cat([shard.weights[: shard.stop - shard.start] for shard in shards])
            stale |= (copies != weights.to(device)).any()
        return stale

    def release(self, frozen_too: bool) -> None:
        for shard in self._others + self._keepable * frozen_too:
            compat.release(shard.param)
