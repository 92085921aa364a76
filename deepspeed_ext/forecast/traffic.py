"""Works out the bytes that a step sends at each ``keep_gathered`` budget, and the memory that a device needs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from .. import compat
from ..backends.buckets import Entry, capped, fill_buckets
from ..backends.replicated.backend import reduces_during_backward
from ..backends.replicated.shard import WholeShard
from ..backends.sharded.gathering.budget import DryRun
from ..backends.sharded.gathering.units import find_units, mark_mixtures_as_leaves
from ..backends.sharded.reduction import bucket_sizes
from ..distributed.shard_math import Partition
from ..selection import Selected, subtract
from ..state.checksums import Checksums
from ..state.gradient_slots import is_packed, sent_part
from .memory import Forecast

# Each phase takes a dry run of the whole model, so a long schedule is sampled.
_MAX_PHASES = 32


@dataclass(frozen=True)
class StepCost:
    """The bytes that a rank keeps gathered, and the average size of the tensors that a step gathers and reduces."""

    kept: int
    gathered: int
    reduced: int


class ReplicatedTraffic:
    """Forecasts stages 0 to 2, which send only the trainable parts and ignore ``keep_gathered``."""

    keepable = 0

    def __init__(self, forecast: Forecast, steps: int) -> None:
        self._forecast, self._steps = forecast, steps

    def cost(self, budget: float) -> StepCost:
        forecast, gathered, reduced = self._forecast, 0, 0
        rounds = forecast.micro_batches if forecast.zero.stage == 2 else 1
        for span, phase in forecast.timeline(self._steps) if forecast.world_size > 1 else ():
            gathered += len(span) * sum(sent_part(part).numel * t.param.itemsize for t, part in phase.selected.items())
            reduced += len(span) * rounds * _reduced_bytes(forecast, phase.selected)
        return StepCost(0, round(gathered / self._steps), round(reduced / self._steps))

    def needed_on_device(self) -> int:
        """Returns the bytes of the state and the buckets, without activations."""
        forecast, peak = self._forecast, self._forecast.peak(self._steps)
        phases = [phase.selected for _, phase in forecast.timeline(self._steps)]
        offloaded = compat.is_offloaded(forecast.zero.offload_optimizer)
        state = max(map(forecast.unreduced_bytes, phases)) if offloaded else peak.gradients + peak.optimizer
        return peak.weights + state + self._most_bucket_bytes

    def free_in_backward(self) -> int:
        """Returns the bytes of the buckets, if they are only filled when the activations are gone."""
        return 0 if reduces_during_backward(self._forecast.zero) else self._most_bucket_bytes

    @cached_property
    def _most_bucket_bytes(self) -> int:
        return max(self._bucket_bytes(phase.selected) for _, phase in self._forecast.timeline(self._steps))

    def _bucket_bytes(self, selected: Selected) -> int:
        """One bucket of gradients fills while another is in flight. Later the step gathers one bucket of weights."""
        zero, partition = self._forecast.zero, Partition(0, self._forecast.world_size)
        entries = [
            Entry(WholeShard(tensor, partition, Checksums(), is_watched=False), part)
            for tensor, part in reversed(selected.items())
        ]

        def largest(size: int, dtype_of: Callable[[nn.Parameter], torch.dtype], by_rank: bool) -> int:
            buckets = fill_buckets(entries, capped(size), dtype_of, by_rank)
            return max((math.prod(bucket.shape) * bucket.dtype.itemsize for bucket in buckets), default=0)

        sent_dtype, scatters = self._forecast.precision.communication.__getitem__, zero.stage and zero.reduce_scatter
        gradients = largest(zero.reduce_bucket_size, sent_dtype, scatters)
        weights = largest(zero.allgather_bucket_size, lambda param: param.dtype, by_rank=True)
        return max(2 * gradients, weights, self._forecast.exchange_bytes(selected))


class ShardedTraffic:
    """Forecasts stage 3, by running the engine's own gathering policy on the model's shapes."""

    def __init__(self, forecast: Forecast, steps: int) -> None:
        self._forecast, self._steps = forecast, steps
        sizes = {tensor.param: tensor.param.nbytes for tensor in forecast.catalog}
        zero, limits = forecast.zero, compat.gather_limits(forecast.config)
        compat.mark_leaf_modules(forecast.model, forecast.config)
        mark_mixtures_as_leaves(forecast.model, forecast.catalog)
        persistent = compat.choose_persistent(sizes, zero.param_persistence_threshold, zero.model_persistence_threshold)
        units = find_units(forecast.model, limits, sizes.keys(), persistent)
        self._dry_run = DryRun(units, limits, persistent, sizes, forecast.micro_batches)
        narrowed = {param: param.numel() * dtype.itemsize for param, dtype in forecast.precision.communication.items()}
        # Under torch_autocast, DeepSpeed gathers a weight in the dtype in which it reduces the gradient.
        self._as_sent = replace(self._dry_run, sizes=narrowed if forecast.config.torch_autocast_enabled else sizes)
        self.keepable = sum(size for param, size in sizes.items() if param not in persistent)
        phases = [(len(span), phase.selected) for span, phase in forecast.timeline(steps)]
        self._phases = phases[:: math.ceil(len(phases) / _MAX_PHASES)]

    def cost(self, budget: float) -> StepCost:
        kept, gathered, reduced = 0, 0, 0
        for steps, selected in self._phases:
            trainable = {tensor.param for tensor in selected}
            chosen = self._dry_run.choose(budget, trainable)
            kept = max(kept, sum(param.nbytes for param in chosen))
            packed = {t.param: part.numel * t.param.itemsize for t, part in selected.items() if is_packed(part)}
            gathered += steps * self._as_sent.gathered_bytes(trainable, chosen, packed)
            reduced += steps * self._forecast.micro_batches * _reduced_bytes(self._forecast, selected)
        total = sum(steps for steps, _ in self._phases) if self._forecast.world_size > 1 else math.inf
        return StepCost(kept, round(gathered / total), round(reduced / total))

    def needed_on_device(self) -> int:
        """Returns the bytes of the state, the gathered layers and the buckets at a budget of 0, without activations."""
        zero, peak = self._forecast.zero, self._forecast.peak(self._steps)
        weights = 0 if compat.is_offloaded(zero.offload_param) else peak.weights
        state = 0 if compat.is_offloaded(zero.offload_optimizer) else peak.gradients + peak.optimizer
        return weights + state + max(self._buffer_bytes(selected) for _, selected in self._phases)

    def free_in_backward(self) -> int:
        return 0

    def _buffer_bytes(self, selected: Selected) -> int:
        size, packed = self._forecast.zero.reduce_bucket_size, {t: p for t, p in selected.items() if is_packed(p)}
        buckets = bucket_sizes(_gradients(self._forecast, subtract(selected, packed)), size)
        # Packed gradients wait for their bucket, and are then copied into it.
        waiting = bucket_sizes(_gradients(self._forecast, packed), capped(size))
        buckets = Counter(buckets) + Counter(waiting) + Counter(waiting)
        gathered = self._dry_run.peak_bytes({tensor.param for tensor in selected})
        return max(gathered, self._forecast.exchange_bytes(selected)) + sum(
            dtype.itemsize * numel for dtype, numel in buckets.items()
        )


def _gradients(forecast: Forecast, selected: Selected) -> Iterator[tuple[torch.dtype, int]]:
    """Yields the dtype and the number of elements of each gradient, as the ranks send it."""
    for tensor, part in selected.items():
        yield forecast.precision.communication[tensor.param], sent_part(part).numel


def _reduced_bytes(forecast: Forecast, selected: Selected) -> int:
    return sum(dtype.itemsize * numel for dtype, numel in _gradients(forecast, selected))
