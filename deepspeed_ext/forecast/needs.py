"""Works out the device and host memory that a job needs, and whether it has them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from .. import compat
from ..schedules import Importance
from ..selection import Selected, elements, subtract
from .activations import activation_bytes
from .memory import Forecast
from .traffic import ReplicatedTraffic, ShardedTraffic


@dataclass(frozen=True)
class Job:
    """What advice may change."""

    settings: dict[str, Any]
    world_size: int
    checkpointing: bool


@dataclass(frozen=True, kw_only=True)
class Given:
    """What the user has said about the run and the machines, beside the ``Job``."""

    auto_dtype: str = "bf16"
    steps: int | None = None
    device_memory: int | None = None
    host_memory: int | None = None
    """Of one machine."""
    ranks_per_node: int = 8
    activations: int | None = None
    sequence_length: int | None = None
    micro_batch: int | None = None


class Needs:
    """The memory of one job. Sizes are in bytes, on the fullest rank or machine."""

    def __init__(self, model: nn.Module, job: Job, given: Given, measured: dict[bool, int] | None = None) -> None:
        """``measured`` holds activations by ``job.checkpointing``. It may be shared with jobs that train no more."""
        self.job, self.given, self.measured = job, given, {} if measured is None else measured
        self.forecast = forecast = Forecast(model, job.settings, job.world_size, given.auto_dtype)
        self.steps = given.steps or (forecast.schedule.typical_steps() if forecast.schedule else 1)
        self.traffic = (ShardedTraffic if forecast.zero.stage == 3 else ReplicatedTraffic)(forecast, self.steps)
        self.peak = forecast.peak(self.steps)
        self.micro_batch: int = given.micro_batch or forecast.config.train_micro_batch_size_per_gpu

    @cached_property
    def state_and_buffers(self) -> int:
        return self.traffic.needed_on_device()

    @property
    def activations(self) -> int:
        given = self.given
        if given.activations is not None or given.sequence_length is None:
            return (given.device_memory or 0) // 3 if given.activations is None else given.activations
        if self.job.checkpointing not in self.measured:
            self.measured[self.job.checkpointing] = activation_bytes(
                self.forecast.model,
                self._longest_backward(),
                self.micro_batch,
                given.sequence_length,
                self.job.checkpointing,
            )
        return self.measured[self.job.checkpointing]

    @cached_property
    def without_kept(self) -> int:
        """A step's temporaries come when the activations are gone."""
        return self.state_and_buffers + max(self.activations - self.traffic.free_in_backward(), self._for_update())

    @property
    def kept(self) -> int:
        return int(min(self.forecast.block.budget, self.traffic.keepable))

    @property
    def device(self) -> int:
        return self.without_kept + self.kept

    @property
    def host(self) -> int:
        zero, peak = self.forecast.zero, self.peak
        of_a_rank = peak.parked + (peak.weights if zero.stage == 3 and compat.is_offloaded(zero.offload_param) else 0)
        of_a_rank += peak.gradients + peak.optimizer if compat.is_offloaded(zero.offload_optimizer) else 0
        return of_a_rank * min(self.job.world_size, self.given.ranks_per_node)

    @property
    def fits(self) -> bool:
        limits = [math.inf if size is None else size for size in (self.given.device_memory, self.given.host_memory)]
        return self.host <= limits[1] and self.device <= limits[0]

    @property
    def room(self) -> int:
        """What is left of the device for kept weights. It is negative if the job does not fit without any."""
        assert self.given.device_memory is not None
        return self.given.device_memory - self.without_kept

    @property
    def largest_budget(self) -> int | str | None:
        """That room as a value of ``keep_gathered``, or None if there is none."""
        return None if self.room < 0 else "all" if self.room >= self.traffic.keepable else self.room

    def _for_update(self) -> int:
        """One cohort's gradient in the masters' dtype, and about as much again in torch's AdamW."""
        forecast = self.forecast
        if compat.is_offloaded(forecast.zero.offload_optimizer):
            return 0
        largest = max(forecast.most_held(phase.selected) for _, phase in forecast.timeline(self.steps))
        copies = 1 if forecast.config.optimizer_name else 2
        return copies * min(largest, int(forecast.zero.sub_group_size)) * forecast.precision.masters.itemsize

    def _longest_backward(self) -> Selected:
        """What trains in the phase whose backward goes furthest, and so keeps the most."""
        forecast, schedule = self.forecast, self.forecast.schedule
        if isinstance(schedule, Importance):
            return schedule.reach()
        places, always = {tensor: n for n, tensor in enumerate(forecast.catalog)}, getattr(schedule, "always", {})
        phases = (phase.selected for _, phase in forecast.timeline(self.steps))

        def first_then_largest(own: Selected) -> tuple[float, int]:
            return min(map(places.__getitem__, subtract(own, always)), default=math.inf), -elements(own)

        return min(phases, key=first_then_largest)
