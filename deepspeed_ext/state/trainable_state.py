"""Everything that depends on the trainable set, and the methods that change it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from deepspeed.accelerator import get_accelerator

from ..refusals import is_elementwise
from ..selection import Rows, RowsByName, subtract
from ..switching.plan import Plan, Planner
from ..zero3 import backend as stock
from ..zero3.gradient_hooks import GradientHooks
from .cohort import lay_out
from .cohort_store import CohortStore
from .gradient_slots import GradientSlots
from .memory import StateMemory
from .rounding import round_into_weights
from .shard import Shard
from .update import Updater

# The size of a pretrained transformer's weights, to an order of magnitude.
_TYPICAL_WEIGHT = 0.1


class TrainableState:
    def __init__(self, zero: stock.Stock, planner: Planner) -> None:
        self._zero = zero
        self.shards = {name: Shard(info, planner.params[name]) for name, info in planner.catalog.tensors.items()}
        self.active: RowsByName = {}
        device = torch.device("cpu" if zero.offload_optimizer else get_accelerator().current_device_name())
        self.memory = StateMemory(device, pinned=zero.offload_optimizer_pin_memory)
        # State that is not element-wise cannot be split, so such an optimizer gets a cohort for each tensor.
        size_limit = int(zero.sub_group_size) if is_elementwise(zero.optimizer) else 0
        self.store = CohortStore(zero.optimizer, self.memory, zero.master_weights_and_grads_dtype, size_limit)
        self.slots = GradientSlots(self.memory, zero._grad_accumulation_dtype)
        self.updater = Updater(self.store, self.slots, keeps_scratch=zero.offload_optimizer)
        self.hooks = GradientHooks(zero)

    def by_shard(self, selected: RowsByName) -> dict[Shard, Rows]:
        return {self.shards[name]: rows for name, rows in selected.items()}

    @torch.inference_mode(False)
    def apply(self, plan: Plan, keep_gradients: bool = False, rounding_step: int | None = None) -> None:
        """Free the leavers, then allocate the joiners.

        With ``keep_gradients`` there must be no joiner. With ``rounding_step``, dropped masters round stochastically.
        """
        stock.quiesce(self._zero)
        if rounding_step is not None and plan.on_freeze == "drop":
            self._round_stochastically(plan.leaving, rounding_step)
        if not keep_gradients:
            self.slots.clear()
        self.updater.scratch = None
        self.store.leave(self.by_shard(plan.leaving), plan.on_freeze)
        self.store.resume(self.by_shard(plan.resuming))
        self.store.join(self.by_shard(plan.joining), plan.groups)
        self.store.merge_fragments()
        for name in plan.target.keys() - self.active.keys():
            self.shards[name].mark_seen()
        self.activate(plan.target, keep_gradients)

    def activate(self, target: RowsByName, keep_gradients: bool = False) -> None:
        """Give slots and hooks to ``target``, which the active cohorts must already cover."""
        self.active = target
        rows = self.by_shard(target)
        if keep_gradients:
            self.slots.narrow_to(rows)
        else:
            self.slots.lay_out(rows)
        self.memory.free_spares()
        stock.publish(self._zero, rows, self.slots)
        self.hooks.watch(rows)
        # The reduce and all-gather streams do not wait for the one that filled the new buffers.
        get_accelerator().synchronize()

    def likely_rounded_away(self, leaving: RowsByName) -> list[str]:
        """The leavers that have moved too little for rounding to the nearest weight to keep most of it."""
        names = []
        for cohort in self.store.active:
            group = self._zero.param_groups[cohort.group]
            # Adam moves a weight by at most about the learning rate in a step.
            distance = cohort.steps * max(float(group.get(key) or 0) for key in ("lr", "initial_lr"))
            for shard in filter(self._loses_bits, cohort.pieces):
                if shard.name in leaving and 0 < distance < _TYPICAL_WEIGHT * torch.finfo(shard.weights.dtype).eps:
                    names.append(shard.name)
        return names

    def remove(self, names: Iterable[str]) -> None:
        """Free all state of tensors that have left the model, and every slot and hook. Call ``activate`` next."""
        gone = {name: self.shards[name].info.all_rows for name in names}
        stock.quiesce(self._zero)
        self.slots.clear()
        self.hooks.watch(())
        self.updater.scratch = None
        self.store.leave(self.by_shard(gone), "drop")
        self.active = subtract(self.active, gone)

    def rebind(self, planner: Planner, renamed: Mapping[str, str]) -> None:
        staying = {renamed[name]: shard for name, shard in self.shards.items() if name in renamed}
        self.shards = {}
        for name, info in planner.catalog.tensors.items():
            shard = staying.get(name)
            self.shards[name] = shard if shard and shard.info.shape == info.shape else Shard(info, planner.params[name])
            self.shards[name].info = info
        self.active = planner.catalog.ordered({renamed[name]: rows for name, rows in self.active.items()})

    @torch.inference_mode(False)
    def reset(self, selected: RowsByName) -> None:
        get_accelerator().synchronize()
        self.store.reset(self.by_shard(selected))
        self.store.merge_fragments()
        get_accelerator().synchronize()
        self.memory.free_spares()
        self.updater.scratch = None

    def clear(self) -> None:
        """Free all state and remove all hooks."""
        stock.quiesce(self._zero)
        self.slots.clear()
        self.store.clear()
        self.updater.scratch = None
        self.activate({})

    def _loses_bits(self, shard: Shard) -> bool:
        return shard.weights.dtype.itemsize < self.store.master_dtype.itemsize

    def _round_stochastically(self, leaving: RowsByName, step: int) -> None:
        self.store.follow_edits()
        rows = {shard: picked for shard, picked in self.by_shard(leaving).items() if self._loses_bits(shard)}
        for cohort in self.store.active:
            parts, _ = lay_out({shard: own & rows[shard] for shard, own in cohort.rows.items() if shard in rows})
            for part in parts.values():
                round_into_weights(cohort, part, step)
        get_accelerator().synchronize()
        for shard in rows:
            shard.mark_seen()
            shard.forget_copies()
