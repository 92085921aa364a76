"""Everything that depends on the trainable set, and the one method that changes it."""

from __future__ import annotations

import torch
from deepspeed.accelerator import get_accelerator

from ..selection import Rows, RowsByName
from . import stock
from .hooks import GradientHooks
from .memory import StateMemory
from .plan import Plan, Planner
from .shard import Shard
from .slots import GradientSlots
from .store import CohortStore
from .support import is_elementwise
from .update import Updater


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

    def apply(self, plan: Plan, keep_gradients: bool = False) -> None:
        """Free the leavers, then allocate the joiners. With ``keep_gradients`` there must be no joiner."""
        stock.quiesce(self._zero)
        if not keep_gradients:
            self.slots.clear()
        self.updater.scratch = None
        self.store.leave(self.by_shard(plan.leaving), plan.on_freeze)
        self.store.resume(self.by_shard(plan.resuming))
        self.store.join(self.by_shard(plan.joining), plan.groups)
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

    def reset(self, selected: RowsByName) -> None:
        get_accelerator().synchronize()
        self.store.reset(self.by_shard(selected))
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
