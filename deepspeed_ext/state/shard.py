"""This rank's part of one parameter."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import nn

from .. import ops
from ..distributed.shard_math import Partition, shard_size
from ..selection import Rows, TensorInfo


class Shard(ABC):
    """Knows which elements of a parameter this rank updates. The backend's subclass knows where they are stored."""

    def __init__(self, info: TensorInfo, param: nn.Parameter, partition: Partition) -> None:
        self.info = info
        self.param = param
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
    def edited_among(cls, shards: Sequence[Shard]) -> set[Shard]:
        """Those to which someone else has written since ``mark_seen``, as ``GatheredParameters`` does."""
        return {shard for shard in shards if shard.weights._version != shard._seen_version}

    def mark_seen(self) -> None:
        self._seen_version = self.weights._version

    def table(self, rows: Rows) -> ops.RunTable:
        """Where these rows of the whole tensor lie in this shard."""
        if rows == self.info.all_rows:
            return self._whole
        return ops.RunTable(rows.runs(self.info.row_size, self.start, self.stop))

    def table_in_whole(self, rows: Rows) -> ops.RunTable:
        return ops.RunTable(rows.runs(self.info.row_size, 0, self.info.numel))

    def elements_before(self, rows: Rows) -> int:
        """How many elements of these rows the lower ranks have."""
        return int(rows.runs(self.info.row_size, 0, min(self.start, self.info.numel))[:, 1].sum())
