"""Works out what a config will train and how much memory that will take, from shapes alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from .. import compat
from ..backends.replicated.backend import gradient_dtype, reduces_during_backward
from ..config.block import ExtConfig
from ..distributed.exchange import ROUND_SIZE, assign_owners
from ..distributed.shard_math import shard_size
from ..model.index import ModelIndex
from ..schedules import Importance, Phase, Schedule, ScheduleState
from ..selection import Part, Selected, TensorInfo, subtract, unite
from ..state.cohort import seen_shape
from ..state.gradient_slots import is_packed, sent_part
from ..state.tables import shares_of
from ..state.update_rule import UpdateRule
from ..switching.from_schedule import FromSchedule
from ..switching.plan import check_trainable, refuse_empty
from ..switching.startup import checked_rates, configured_selection
from .settings import read_settings, stand_in_optimizer, whole_moments


@dataclass(frozen=True)
class Cost:
    """The bytes of each kind of memory, on the rank that holds the most of that kind."""

    weights: int
    gradients: int
    optimizer: int
    """Masters and moments, including those kept for frozen rows under ``on_freeze="keep"``."""
    parked: int = 0
    """Masters and moments in host memory under ``on_freeze="offload"``."""


def with_state_after(with_state: Selected, selected: Selected) -> Selected:
    """What has optimizer state once ``selected`` has trained, if frozen state is kept."""
    return unite({t: part for t, part in with_state.items() if not part.crosses(selected.get(t))}, selected)


class Forecast:
    """Selects what trains as ``deepspeed.initialize`` would, with the same refusals, and counts the bytes."""

    def __init__(self, model: nn.Module, settings: dict[str, Any], world_size: int, auto_dtype: str) -> None:
        """Casts the model's parameters. ``auto_dtype`` is the precision where the config says "auto"."""
        self.model, self.world_size = model, world_size
        self.config, self.precision = read_settings(model, settings, world_size, auto_dtype)
        self.zero, self.micro_batches = self.config.zero_config, self.config.gradient_accumulation_steps
        self.block: ExtConfig = self.zero.deepspeed_ext
        optimizer, moments = stand_in_optimizer(self.config, model)
        index, rule = ModelIndex(model, optimizer), UpdateRule(optimizer)
        self._moments, self._whole_moments = moments, partial(whole_moments, optimizer, moments)
        self._owned = {tensor for tensor, group in index.groups.items() if rule.placement_in(group).is_whole}
        self.catalog, self.everything = index.catalog, index.flags.read()
        checked_rates(self.block, self.catalog, rule, index)
        self.schedule: Schedule | None = None
        self._peaks: dict[int, Cost] = {}
        if (spec := self.block.schedule) is not None:
            self.schedule = FromSchedule(index, self.block, rule, spec, self.everything, ScheduleState()).schedule
        selected = configured_selection(self.block, self.catalog)
        self._fixed = self.everything if selected is None else selected
        check_trainable(rule, self._fixed)
        refuse_empty(self._fixed, {})
        self._weight_bytes = sum(
            (self._shard_size(tensor) if self.zero.stage == 3 else tensor.numel) * tensor.param.itemsize
            for tensor in self.catalog
        )

    def timeline(self, steps: int) -> Iterator[tuple[range, Phase]]:
        """Yields each phase of the first ``steps`` steps, with the steps that it covers."""
        if self.schedule is None:
            yield range(steps), Phase("the whole run", self._fixed)
        else:
            yield from self.schedule.preview(steps)

    def peak(self, steps: int) -> Cost:
        """Returns the peak of each kind of memory over the first ``steps`` steps."""
        if steps not in self._peaks:
            self._peaks[steps] = self._peak(steps)
        return self._peaks[steps]

    def _peak(self, steps: int) -> Cost:
        if isinstance(self.schedule, Importance):
            return self._worst_case(self.schedule)
        costs, trained = [], Selected()
        for _, phase in self.timeline(steps):
            if self.block.on_switch != "drop":
                trained = with_state_after(trained, phase.selected)
            costs.append(self.cost(phase.selected, subtract(trained, phase.selected)))
        return Cost(*map(max, zip(*map(astuple, costs), strict=True)))

    def cost(self, selected: Selected, frozen_with_state: Selected) -> Cost:
        active, frozen = self._state_bytes(selected), self._state_bytes(frozen_with_state)
        slots = (self._slot_sizes(tensor, part) * self._gradient_size(tensor) for tensor, part in selected.items())
        gradients = sum(slots, np.zeros_like(active)) + self.unreduced_bytes(selected)
        if compat.is_offloaded(self.zero.offload_optimizer):
            gradients += self._held(selected) * self.precision.masters.itemsize  # the copy that the optimizer reads
        parks = self.block.on_switch == "offload"
        return Cost(
            weights=self._weight_bytes,
            gradients=int(np.max(gradients)),
            optimizer=int((active if parks else active + frozen).max()),
            parked=int(frozen.max()) if parks else 0,
        )

    def most_held(self, selected: Selected) -> int:
        return int(self._held(selected).max())

    def moment_bytes(self, tensor: TensorInfo, part: Part) -> int:
        """Returns the size of a part's moments on all ranks together."""
        count = self._whole_moments(seen_shape(part)) if tensor in self._owned else self._moments * part.numel
        return count * self.precision.moments.itemsize

    def exchange_bytes(self, selected: Selected) -> int:
        """Bounds the device memory in which a step makes tensors whole: their two buffers, and the tensors."""
        sizes = [2 * part.numel for tensor, part in selected.items() if tensor in self._owned]
        if not sizes or self.world_size == 1:
            return 0
        assign_owners(sizes, loads := np.zeros(self.world_size, dtype=np.int64))
        copies = 2 if compat.is_offloaded(self.zero.offload_optimizer) else 3
        return copies * min(int(loads.max()), max(ROUND_SIZE, *sizes)) * self.precision.masters.itemsize

    def unreduced_bytes(self, selected: Selected) -> int:
        """Returns the size of the gradients that each rank holds until they are reduced, at stages 0 and 1."""
        if self.zero.stage == 0:
            return sum(tensor.param.nbytes for tensor in selected)
        if self.zero.stage == 1 and (self.micro_batches > 1 or not reduces_during_backward(self.zero)):
            return sum(sent_part(part).numel * self._gradient_size(tensor) for tensor, part in selected.items())
        return 0

    def _worst_case(self, schedule: Importance) -> Cost:
        """Bounds every draw, by filling the schedule's budget with the tensors that cost the most for each element."""
        reach = dict(schedule.always)
        least: dict[TensorInfo, int] = {}  # the fewest elements of the budget that a tensor takes if any of it is drawn
        for block in schedule.candidates:
            for tensor, part in subtract(block.selected, schedule.always).items():
                reach[tensor] = part | reach.get(tensor)
                least[tensor] = min(part.numel, least.get(tensor, schedule.room))
        costs = {tensor: self.cost({tensor: reach[tensor]}, {}) for tensor in least}
        fixed, everything = self.cost(schedule.always, {}), self.cost({}, reach)

        def bound(kind: str) -> int:
            total, room = getattr(fixed, kind), schedule.room
            for tensor in sorted(costs, key=lambda tensor: -getattr(costs[tensor], kind) / least[tensor]):
                taken = min(room, least[tensor])
                total, room = total + getattr(costs[tensor], kind) * taken // least[tensor], room - taken
            return total

        # Sooner or later every block has trained, and its state stays unless it is dropped.
        optimizer = everything.optimizer if self.block.on_switch == "keep" else bound("optimizer")
        return Cost(fixed.weights, bound("gradients"), optimizer, everything.parked)

    def _gradient_size(self, tensor: TensorInfo) -> int:
        """Only stage 3 narrows gradients, and not those of the parameters that DeepSpeed keeps in fp32."""
        if self.zero.stage == 3 and tensor.param.dtype == self.precision.weights:
            return self.precision.accumulation.itemsize
        return gradient_dtype(self.precision.accumulation, tensor.param).itemsize

    def _shard_size(self, tensor: TensorInfo) -> int:
        return shard_size(tensor.numel, self.world_size)

    def _slot_sizes(self, tensor: TensorInfo, part: Part) -> np.ndarray | int:
        return self._held({tensor: part}) if is_packed(part) else self._shard_size(tensor)

    def _held(self, selected: Selected) -> np.ndarray:
        """Counts the selected elements on each rank."""
        held = np.zeros(self.world_size, dtype=np.int64)
        for part in selected.values():
            held += shares_of(part, self.world_size)
        return held

    def _state_bytes(self, selected: Selected) -> np.ndarray:
        """Counts the masters and moments on each rank. It chooses the owners afresh, where a run keeps earlier ones."""
        owned = {tensor: part for tensor, part in selected.items() if tensor in self._owned}
        total = self._held(selected) * self.precision.masters.itemsize
        total += self._held(subtract(selected, owned)) * self._moments * self.precision.moments.itemsize
        owners = assign_owners([part.numel for part in owned.values()], np.zeros(self.world_size, dtype=np.int64))
        for (tensor, part), owner in zip(owned.items(), owners, strict=True):
            total[owner] += self.moment_bytes(tensor, part)
        return total
