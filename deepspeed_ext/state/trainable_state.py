"""Everything on this rank whose size depends on the trainable set."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from ..selection import Rows, RowsByName, subtract
from .cohort import Cohort, lay_out
from .cohort_store import CohortStore, Fate, Status
from .gradient_slots import GradientSlots
from .host_gradients import HostGradients
from .memory import StateMemory
from .optimizer_traits import is_elementwise
from .rates import Rates
from .rounding import round_into_weights
from .runs import pack, unpack
from .shard import Shard
from .update import Updater

# The size of a pretrained transformer's weights, to an order of magnitude.
_TYPICAL_WEIGHT = 0.1


@dataclass(frozen=True, kw_only=True)
class StateOptions:
    """Where and in which dtypes the DeepSpeed config puts gradients and optimizer state."""

    device: torch.device
    offloaded: bool = False
    pinned: bool = False
    master_dtype: torch.dtype = torch.float32
    gradient_dtype: Callable[[nn.Parameter], torch.dtype] = lambda param: param.dtype
    cohort_size: int = 10**9
    """The elements on a rank at which a cohort is full. It bounds the temporary memory of a step and of a switch."""


class NewCohort(NamedTuple):
    """A cohort that comes from elsewhere, such as a checkpoint."""

    rows: RowsByName
    group: int
    status: Status
    steps: int
    fill: Callable[[Cohort], None]
    """Writes the master and the optimizer's state, once the cohort is allocated."""
    warming_up: bool = False
    rested: int | None = None


class TrainableState:
    """Owns this rank's shards by name, the trainable set, and the slots and cohorts that serve it.

    Only the ``Switcher`` calls the methods that change the set, and it makes the same calls on every rank.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        options: StateOptions,
        shards: Iterable[Shard],
        rates: Rates | None = None,
        confirm: Callable[[], None] = lambda: None,
    ) -> None:
        """``confirm`` raises unless the switch has worked on every rank so far."""
        self.optimizer = optimizer
        self.active: RowsByName = {}
        self.memory = StateMemory(options.device, options.pinned)
        # State that is not element-wise cannot be split, so such an optimizer gets a cohort for each tensor.
        size_limit = options.cohort_size if is_elementwise(optimizer) else 0
        self.store = CohortStore(optimizer, self.memory, options.master_dtype, size_limit, rates or Rates(), confirm)
        self.slots = GradientSlots(self.memory, options.gradient_dtype)
        self.host_gradients = HostGradients(self.store, self.slots) if options.offloaded else None
        self.updater = Updater(self.store, self.slots, self.host_gradients)
        self._set_shards(shards)

    def shard_of(self, param: nn.Parameter) -> Shard:
        return self._by_param[param]

    def by_shard(self, selected: RowsByName) -> dict[Shard, Rows]:
        return {self.shards[name]: rows for name, rows in selected.items()}

    def set_masters(self, shard: Shard, values: torch.Tensor) -> None:
        """Overwrite all masters that the shard has, frozen ones too. ``values`` is laid out like the shard."""
        for cohort, piece in self.store.pieces_of(shard):
            pack(values.to(self.store.master_dtype), piece.table, piece.of(cohort.master))

    def squared_norms(self) -> torch.Tensor:
        """This rank's part of each trainable tensor's squared gradient norm, in the order of ``active``."""
        return self.updater.squared_norms(self.by_shard(self.active))

    def would_lose_bits(self, leaving: RowsByName) -> bool:
        """Whether dropping these masters loses precision."""
        return any(map(self._loses_bits, self.by_shard(leaving)))

    def likely_rounded_away(self, leaving: RowsByName) -> list[str]:
        """The leaving tensors that have moved so little that rounding to the nearest weight loses most of it."""
        names = []
        for cohort in self.store.active:
            group = self.optimizer.param_groups[cohort.group]
            # Adam moves a weight by at most about the learning rate in a step.
            distance = cohort.steps * max(float(group.get(key) or 0) for key in ("lr", "initial_lr"))
            distance *= self.store.rates.scale(cohort)
            for shard in filter(self._loses_bits, cohort.pieces):
                if shard.name in leaving and 0 < distance < _TYPICAL_WEIGHT * torch.finfo(shard.weights.dtype).eps:
                    names.append(shard.name)
        return names

    # The parts of a switch

    def round_stochastically(self, leaving: RowsByName, step: int) -> dict[Shard, Rows]:
        """Round the masters that are about to be dropped into their weights. Returns the rows that changed.

        Those masters must have followed all edits.
        """
        rows = {shard: picked for shard, picked in self.by_shard(leaving).items() if self._loses_bits(shard)}
        for cohort in self.store.active:
            parts, _ = lay_out({shard: own & rows[shard] for shard, own in cohort.rows.items() if shard in rows})
            for part in parts.values():
                round_into_weights(cohort, part, step)
        for shard in rows:
            shard.mark_seen()
        return rows

    def undo_rounding(self, leaving: RowsByName) -> None:
        """Round to the nearest again, where the masters are still there."""
        for cohort in self.store.active:
            for shard, piece in cohort.pieces.items():
                if shard.name in leaving:
                    unpack(piece.of(cohort.master), piece.table, shard.weights)

    def free_gradients(self, keep_slots: bool) -> None:
        if self.host_gradients:
            self.host_gradients.clear()
        if not keep_slots:
            self.slots.clear()

    def freeze(self, leaving: RowsByName, on_freeze: Fate) -> None:
        self.store.leave(self.by_shard(leaving), on_freeze)
        self.active = subtract(self.active, leaving)

    def discard(self, names: Iterable[str]) -> None:
        """Free all state of these tensors, also what was kept or parked."""
        self.freeze({name: self.shards[name].info.all_rows for name in names}, "drop")

    def rename(self, shards: Iterable[Shard], active: RowsByName) -> None:
        """Follow a change to the model. A tensor that has state must keep its ``Shard``."""
        self._set_shards(shards)
        self.active = active

    def add(self, new: NewCohort) -> None:
        cohort = self.store.add(self.by_shard(new.rows), new.group, new.status)
        cohort.steps, cohort.warming_up, cohort.rested = new.steps, new.warming_up, new.rested
        new.fill(cohort)

    def thaw(self, resuming: RowsByName, joining: RowsByName, groups: Mapping[str, int], late: bool) -> None:
        """``resuming`` has state that was kept or parked, and ``joining`` gets fresh state in its param group."""
        self.store.resume(self.by_shard(resuming), late)
        self.store.join(self.by_shard(joining), groups, late)
        for name in (resuming.keys() | joining.keys()) - self.active.keys():
            self.shards[name].mark_seen()

    def cover(self, target: RowsByName, groups: Mapping[str, int], late: bool) -> None:
        """Give fresh state to the rows of ``target`` that no active cohort has."""
        self.store.join(self.by_shard(subtract(target, self.store.active_rows())), groups, late)

    def activate(self, target: RowsByName) -> None:
        """Give slots to ``target``, which the active cohorts must already cover."""
        self.active = target
        self.slots.lay_out(self.by_shard(target))
        if self.host_gradients:
            self.host_gradients.allocate()

    def add_gradient(self, shard: Shard, gradient: torch.Tensor, is_last: bool, non_blocking: bool = False) -> None:
        """Add a reduced gradient to its slot. ``is_last`` says that the window will probably bring no other."""
        total = self.slots.add(shard, gradient, non_blocking)
        if self.host_gradients and is_last:
            self.host_gradients.stage(shard, total)
        else:
            self.unstage(shard)

    def set_gradient(self, shard: Shard, gradient: torch.Tensor) -> None:
        """Replace the window's reduced gradient by one that is laid out like the shard."""
        self.slots.write(shard, gradient)
        self.unstage(shard)

    def forget_gradients(self, params: Iterable[nn.Parameter] | None) -> None:
        self.slots.forget(None if params is None else map(self.shard_of, params))

    def fill_slots(self) -> None:
        for shard in self.slots.fill_unwritten():
            self.unstage(shard)

    def unstage(self, shard: Shard) -> None:
        """Call it whenever a slot is written."""
        if self.host_gradients:
            self.host_gradients.unstage(shard)

    def _set_shards(self, shards: Iterable[Shard]) -> None:
        self.shards = {shard.name: shard for shard in shards}
        self._by_param = {shard.param: shard for shard in self.shards.values()}

    def _loses_bits(self, shard: Shard) -> bool:
        return shard.weights.dtype.itemsize < self.store.master_dtype.itemsize
