"""A rank's part of a whole parameter, as a view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import nn

from ...distributed.shard_math import Partition
from ...selection import TensorInfo
from ...state.checksums import Checksums
from ...state.shard import Shard


class WholeShard(Shard):
    """Edits are noticed by content, since scripts write to whole weights through ``.data``, which leaves no trace."""

    def __init__(self, info: TensorInfo, partition: Partition, checksums: Checksums[Shard] | None) -> None:
        """With no ``checksums``, the weights always count as edited."""
        super().__init__(info, partition)
        self._checksums = checksums

    @property
    def storage(self) -> torch.Tensor:
        return self.param

    @property
    def weights(self) -> torch.Tensor:
        return flat_weights(self.param)[self.start : self.stop]

    @classmethod
    def edited_among(cls, shards: Sequence[Shard]) -> set[Shard]:
        watched = {shard: own for shard in cast("Sequence[WholeShard]", shards) if (own := shard._checksums)}
        edited = set(shards) - watched.keys()
        for checksums in set(watched.values()):
            edited |= checksums.changed({shard: shard.weights for shard in watched})
        return edited

    def mark_seen(self) -> None:
        if self._checksums:
            self._checksums.record(self, self.weights)


def flat_weights(param: nn.Parameter) -> torch.Tensor:
    """A view. As in DeepSpeed, autograd does not see writes to it, so a graph may outlive a step."""
    if not param.is_contiguous():
        with torch.inference_mode(False):
            param.data = param.data.contiguous()
    return param.data.view(-1)
