"""This rank's part of one parameter."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection

import torch

from .. import ops
from ..distributed.shard_math import Partition, shard_size
from ..selection import Part, TensorInfo
from .checksums import Comparison
from .tables import table_of


class Shard(ABC):
    """Knows which elements of a parameter this rank updates. The backend's subclass knows where they are stored."""

    def __init__(self, info: TensorInfo, partition: Partition) -> None:
        self.info = info
        self.param = info.param
        self.shape = info.shape
        self.partition = partition
        self.size = shard_size(info.numel, partition.world_size)
        """Elements with padding; the same on every rank."""
        self.start = self.size * partition.rank
        self.stop = max(self.start, min(self.start + self.size, info.numel))
        self._whole = ops.RunTable([(0, self.stop - self.start)])
        self._seen_version = -1

    @property
    @abstractmethod
    def weights(self) -> torch.Tensor:
        """The model's own elements ``start`` to ``stop``, flat. Padding may follow them."""

    @property
    def storage(self) -> torch.Tensor:
        """The tensor whose memory holds ``weights``. Setting its ``data`` moves them."""
        return self.weights

    @property
    def name(self) -> str:
        return self.info.name

    @classmethod
    def _edits_of(cls, shards: Collection[Shard]) -> Comparison[Shard]:
        return Comparison({shard for shard in shards if shard.weights._version != shard._seen_version})

    @classmethod
    def _mark_seen(cls, shards: Collection[Shard]) -> None:
        for shard in shards:
            shard._seen_version = shard.weights._version

    def table(self, part: Part) -> ops.Table:
        """Where a part of the whole tensor lies in this shard."""
        return self._whole if part.is_whole else table_of(part, self.start, self.stop)

    def stretch_of(self, part: Part) -> slice:
        """Where this rank's elements lie among all the elements of a part."""
        return slice(*part.count_before([self.start, self.stop]))


def edits_of(shards: Collection[Shard]) -> Comparison[Shard]:
    """Finds the shards to which someone else has written since ``mark_seen``, as ``GatheredParameters`` does."""
    return next(iter(shards), Shard)._edits_of(shards)


def mark_seen(shards: Collection[Shard]) -> None:
    next(iter(shards), Shard)._mark_seen(shards)
