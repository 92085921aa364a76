"""What saves and loads remember from one call to the next."""

from __future__ import annotations

import warnings

import torch.distributed as dist

from ..checkpoint.earlier import History
from ..checkpoint.provenance import made_by_libraries
from ..errors import CheckpointError
from ..switching.job import TrainingJob
from ..switching.startup import configured_selection
from .base_weights import BaseWeightTracker
from .unchanged import KnownChecksums


class CheckpointContext:
    """Owns this rank's record of the files that it has written, and of the weights that are still the base model's."""

    def __init__(self, job: TrainingJob) -> None:
        self.job = job
        self.group = job.backend.group
        self.rank = dist.get_rank(self.group)
        self.world_size = dist.get_world_size(self.group)
        self.first_groups = len(job.state.optimizer.param_groups)
        """How many param groups there were at ``initialize``."""
        self.history = History()
        self.checksums = KnownChecksums()
        self.base = BaseWeightTracker()
        job.switcher.mark_non_base(made_by_libraries(job.engine.module))
        for name in job.state.shards.keys() - job.switcher.non_base:
            self.base.begin(job.state.shards[name])
        # It is resolved now, since it may be in a file that is gone by the first save. Start-up has warned already.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.configured = configured_selection(job.config, job.switcher.catalog)
            """What the config selects, or None."""

    def check_partitioning(self) -> None:
        """The format has no room for a parameter that is sharded in another way than the others."""
        for name, shard in self.job.state.shards.items():
            if (shard.partition.rank, shard.partition.world_size) != (self.rank, self.world_size):
                raise CheckpointError(f"{name} is partitioned over other ranks than the engine's data-parallel group")
