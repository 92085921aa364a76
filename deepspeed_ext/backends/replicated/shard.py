"""A rank's part of a whole parameter, as a view."""

from __future__ import annotations

from collections.abc import Collection
from typing import cast

import torch
from torch import nn

from ...distributed.shard_math import Partition
from ...selection import TensorInfo
from ...state.checksums import Checksums, Comparison
from ...state.shard import Shard


class WholeShard(Shard):
    """Edits are noticed by content, since scripts write to whole weights through ``.data``, which leaves no trace."""

    def __init__(self, info: TensorInfo, partition: Partition, checksums: Checksums[Shard], is_watched: bool) -> None:
        """An engine's shards share ``checksums``. Weights that are not watched always count as edited."""
        super().__init__(info, partition)
        self._checksums, self._is_watched = checksums, is_watched

    @property
    def storage(self) -> torch.Tensor:
        return self.param

    @property
    def weights(self) -> torch.Tensor:
        return flat_weights(self.param)[self.start : self.stop]

    @classmethod
    def _edits_of(cls, shards: Collection[Shard]) -> Comparison[Shard]:
        checksums, watched = cls._watched_among(shards)
        return checksums.compare(watched, also=set(shards) - watched.keys())

    @classmethod
    def _mark_seen(cls, shards: Collection[Shard]) -> None:
        checksums, watched = cls._watched_among(shards)
        checksums.record(watched)

    @staticmethod
    def _watched_among(shards: Collection[Shard]) -> tuple[Checksums[Shard], dict[Shard, torch.Tensor]]:
        own = cast("Collection[WholeShard]", shards)
        return next(iter(own))._checksums, {shard: shard.weights for shard in own if shard._is_watched}


def flat_weights(param: nn.Parameter) -> torch.Tensor:
    """A view. As in DeepSpeed, autograd does not see writes to it, so a graph may outlive a step."""
    if not param.is_contiguous():
        with torch.inference_mode(False):
            param.data = param.data.contiguous()
    return param.data.view(-1)
