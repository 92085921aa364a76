"""The state that an engine's saves and loads keep from one call to the next."""

from __future__ import annotations

import torch.distributed as dist

from ... import compat
from ...errors import CheckpointError
from ...model.provenance import presumed_parts
from ...runtime.coordinator import Coordinator
from ...selection import Selected
from ...training.job import TrainingJob
from ..storage.earlier import SaveHistory
from .base_files import BaseFiles
from .base_weights import BaseWeightTracker
from .configured import Configured
from .unchanged import KnownChecksums


class SaveContext:
    """Owns this rank's record of the files that it has written. It does not keep the engine alive."""

    def __init__(self, engine: compat.Engine) -> None:
        self.group = engine.seq_data_parallel_group
        self.vote = Coordinator(self.group).vote
        self.rank = dist.get_rank(self.group)
        self.world_size = dist.get_world_size(self.group)
        self.history = SaveHistory()
        self.checksums = KnownChecksums()


class CheckpointContext(SaveContext):
    """The context of an engine that trains. It also owns the record of the weights that are still the base model's."""

    def __init__(self, job: TrainingJob) -> None:
        super().__init__(job.engine)
        self.job = job
        self.configured = Configured(job)
        self.base, self.base_files = BaseWeightTracker(), BaseFiles()
        index = job.index
        index.mark_non_base(presumed_parts(job.engine.module, index.catalog))
        for tensor, shard in job.state.shards.items():
            self.base.begin(shard, index.non_base.get(tensor))
        index.on_non_base = self._follow_non_base

    def _follow_non_base(self, grown: Selected) -> None:
        for shard, part in self.job.state.by_shard(grown).items():
            self.base.follow(shard, part)

    def check_partitioning(self) -> None:
        """Raises if a parameter is sharded differently from the others, which the format cannot express."""
        for shard in self.job.state.shards.values():
            if (shard.partition.rank, shard.partition.world_size) != (self.rank, self.world_size):
                raise CheckpointError(f"{shard.name} is partitioned over other ranks than the data-parallel group")
