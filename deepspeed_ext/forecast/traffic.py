"""Works out what a step will send at each ``keep_gathered`` budget, and which budget fits a device."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import nn

from .. import compat
from ..backends.sharded.gathering.budget import DryRun
from ..backends.sharded.gathering.units import find_units
from ..forecast.memory import Forecast
from ..selection import (
    Selected,
)

# Each phase takes a dry run of the whole model, so a long schedule is sampled.
_MAX_PHASES = 32


@dataclass(frozen=True)
class StepCost:
    """Bytes. The traffic is the size of the whole tensors, for one optimizer step, averaged over the run."""

    kept: int
    gathered: int
    reduced: int


class WholeTrafficForecast:
    """For stages 0 to 2, where only what trains is sent and a budget has no effect."""

    keepable = 0

    def __init__(self, forecast: Forecast, steps: int) -> None:
        self._forecast = forecast
        self._steps = steps
        self._sent = [(len(span), _sent_bytes(forecast, phase.selected)) for span, phase in forecast.timeline(steps)]

    def cost(self, budget: float) -> StepCost:
        forecast = self._forecast
        sent = sum(steps * size for steps, size in self._sent) / self._steps if forecast.world_size > 1 else 0
        return StepCost(0, round(sent), round(sent * (forecast.micro_batches if forecast.stage == 2 else 1)))

    def needed_on_device(self) -> int:
        """The bytes without activations: the state, a bucket in flight and one that is filling."""
        zero, peak = self._forecast.parsed.zero_config, self._forecast.peak(self._steps)
        offloaded = getattr(zero.offload_optimizer, "device", "none") != "none"
        sent = max(size for _, size in self._sent)
        on_device = (sent if self._forecast.stage < 2 else 0) if offloaded else peak.gradients + peak.optimizer
        bucket = int(zero.reduce_bucket_size) * max(self._forecast.element_size.values())
        return peak.weights + on_device + 2 * min(bucket, sent)


class TrafficForecast:
    """Runs the engine's own gathering policy on the model's shapes."""

    def __init__(self, model: nn.Module, forecast: Forecast, steps: int) -> None:
        self._forecast = forecast
        self._steps = steps
        self._sizes = {tensor.param: tensor.numel * size for tensor, size in forecast.element_size.items()}
        config = forecast.parsed
        compat.mark_leaf_modules(model, config)
        persistent, limits = _persistent(model, config), compat.gather_limits(config)
        units = find_units(model, limits, self._sizes.keys(), persistent)
        self._dry_run = DryRun(units, limits, persistent, self._sizes, forecast.micro_batches)
        self.keepable = sum(size for param, size in self._sizes.items() if param not in persistent)
        phases = [(len(span), phase.selected) for span, phase in forecast.timeline(steps)]
        self._phases = phases[:: math.ceil(len(phases) / _MAX_PHASES)]

    def cost(self, budget: float) -> StepCost:
        kept, gathered, reduced = 0, 0, 0
        for steps, selected in self._phases:
            trainable = {tensor.param for tensor in selected}
            chosen = self._dry_run.choose(budget, trainable)
            kept = max(kept, sum(self._sizes[param] for param in chosen))
            gathered += steps * self._dry_run.gathered_bytes(trainable, chosen)
            reduced += steps * self._forecast.micro_batches * _sent_bytes(self._forecast, selected)
        total = sum(steps for steps, _ in self._phases) if self._forecast.world_size > 1 else math.inf
        return StepCost(kept, round(gathered / total), round(reduced / total))

    def needed_on_device(self) -> int:
        """The bytes at a budget of 0, without activations: the state, and what is gathered or reduced at one time."""
        zero, peak = self._forecast.parsed.zero_config, self._forecast.peak(self._steps)
        offloads = [getattr(kind, "device", "none") != "none" for kind in (zero.offload_param, zero.offload_optimizer)]
        state = (0 if offloads[0] else peak.weights) + (0 if offloads[1] else peak.gradients + peak.optimizer)
        bucket = int(zero.reduce_bucket_size) * max(self._forecast.element_size.values())
        buffers = (
            self._dry_run.peak_bytes({tensor.param for tensor in selected})
            + min(bucket, _sent_bytes(self._forecast, selected))
            for _, selected in self._phases
        )
        return state + max(buffers)


def _sent_bytes(forecast: Forecast, selected: Selected) -> int:
    return sum(forecast.sent_elements(name, rows) * forecast.element_size[name] for name, rows in selected.items())


def _persistent(model: nn.Module, config: compat.Config) -> set[nn.Parameter]:
    largest, room = config.zero_config.param_persistence_threshold, config.zero_config.model_persistence_threshold
    found = set()
    for param in model.parameters():
        if param.numel() <= min(largest, room):
            found.add(param)
            room -= param.numel()
    return found
