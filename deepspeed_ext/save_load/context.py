"""The training job as saves and loads see it, and what they remember from one call to the next."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from ..checkpoint.provenance import made_by_libraries
from ..checkpoint.writer import History
from ..errors import CheckpointError
from ..state.shard import Shard
from ..switching.startup import configured_selection
from ..switching.switcher import Switcher
from ..zero3.backend import Stock
from .base_weights import BaseRecord

T = TypeVar("T")


class Job:
    def __init__(self, engine: Any, zero: Stock, switcher: Switcher) -> None:
        self.engine = engine
        self.zero = zero
        self.switcher = switcher
        self.group = switcher.group
        self.rank = dist.get_rank(self.group)
        self.world_size = dist.get_world_size(self.group)
        self.history = History()
        self.base = BaseRecord()
        switcher.reach(made_by_libraries(engine.module))
        for name in self.shards.keys() - switcher.reached:
            self.base.begin(self.shards[name])
        # Resolved now, since the selection may be a file that is gone by the first save. Start-up has warned already.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.configured = configured_selection(switcher.config, switcher.planner.catalog)

    @property
    def shards(self) -> Mapping[str, Shard]:
        return self.switcher.state.shards

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.zero.optimizer

    def check_partitioning(self) -> None:
        """The format has no room for a parameter that is cut in another way than the others."""
        for name, shard in self.shards.items():
            size = -(-shard.param.ds_numel // self.world_size)
            if (shard.size, shard.start) != (size, size * self.rank):
                raise CheckpointError(f"{name} is partitioned over other ranks than the engine's data-parallel group")

    def from_first_rank(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def add_up(self, numbers: list[int]) -> list[int]:
        """The sums over the ranks of unsigned 64-bit numbers. They travel in halves, which cannot overflow."""
        if not numbers:
            return []
        halves = [divmod(number, 1 << 32) for number in numbers]
        sums = torch.tensor(halves, dtype=torch.int64, device=get_accelerator().current_device_name())
        dist.all_reduce(sums, group=self.group)
        return [(high << 32) + low for high, low in sums.tolist()]
