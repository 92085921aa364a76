"""The gathered parameters that are left at a step.

Stock releases them all and gathers the persistent ones again, one collective each. A frozen one has not changed, so we
keep it, unless some rank has written straight to its shard, as code for moving averages does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from ..state.shard import Shard
from .backend import Stock


class Gathered:
    def __init__(self, zero: Stock, shards: Iterable[Shard], trainable: Container[str]) -> None:
        zero._get_param_coordinator()._clean_inflight_param_registry()
        self._keepable: list[Shard] = []
        self._others: list[Shard] = []
        for shard in shards:
            param = shard.param
            param.ds_active_sub_modules.clear()
            if param.ds_status != ZeroParamStatus.NOT_AVAILABLE:
                (self._keepable if param.ds_persist and shard.name not in trainable else self._others).append(shard)

    def stale(self, device: str) -> torch.Tensor:
        """Whether a frozen copy differs from this rank's shard. A scalar, so that it can travel with the norm."""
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
            shard.param.partition()
