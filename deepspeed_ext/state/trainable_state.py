"""Everything on this rank whose size depends on the trainable set."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import nn

from ..selection import Catalog, Part, Selected, TensorInfo, intersect, subtract
from .cohort import lay_out
from .cohort_store import CohortStore, Fate
from .gradient_slots import GradientSlots
from .host_gradients import HostGradients
from .lineup import Lineup, Listing
from .memory import StateMemory, StateOptions
from .rates import Rates
from .rounding import round_into_weights
from .shard import Shard, mark_seen
from .tables import pack, unpack
from .update import Updater
from .update_rule import UpdateRule

# The size of a pretrained transformer's weights, to an order of magnitude.
_TYPICAL_WEIGHT = 0.1


class TrainableState:
    """Owns this rank's shards, the trainable set, and the slots and cohorts that serve it.

    Only ``switching`` calls the methods that change the set, and it makes the same calls on every rank.
    """

    def __init__(
        self, rule: UpdateRule, options: StateOptions, rates: Rates, listing: Listing, confirm: Callable[[], None]
    ) -> None:
        """``confirm`` raises unless the switch has worked on every rank so far."""
        self.rule, self.optimizer = rule, rule.optimizer
        self.active: Selected = {}
        self.memory = StateMemory(options.device, options.pinned)
        self.store = CohortStore(rule, self.memory, options, rates, confirm)
        self.slots = GradientSlots(self.memory, options.gradient_dtype)
        self.host_gradients = HostGradients(self.store, self.slots) if options.offloaded else None
        self.shards: dict[TensorInfo, Shard] = {}
        lineup = Lineup(self.store, listing, lambda tensor: self.shards[tensor])
        self.updater = Updater(self.store, self.slots, self.host_gradients, lineup)
        self._by_param: dict[nn.Parameter, Shard] = {}

    def shard_of(self, param: nn.Parameter) -> Shard:
        return self._by_param[param]

    def by_shard(self, selected: Selected) -> dict[Shard, Part]:
        return {self.shards[tensor]: part for tensor, part in selected.items()}

    def set_masters(self, shard: Shard, values: torch.Tensor) -> None:
        """Overwrite all masters that the shard has, frozen ones too. ``values`` is laid out like the shard."""
        for cohort, piece in self.store.pieces_of(shard):
            pack(values.to(self.store.master_dtype), piece.table, piece.of(cohort.master))

    def masters_in_one_piece(self) -> dict[Shard, torch.Tensor]:
        """The master of each shard whose trainable elements are all in one cohort."""
        pieces = ((cohort, piece) for cohort in self.store.active for piece in cohort.pieces.values())
        return {
            p.shard: p.of(c.master) for c, p in pieces if not p.part.is_whole and p.part == self.active[p.shard.info]
        }

    def squared_norms(self, parts: Iterable[tuple[TensorInfo, Part]] = ()) -> torch.Tensor:
        """This rank's share of the squared gradient norms of the tensors in ``active``, and then of ``parts``."""
        return self.updater.squared_norms(self.by_shard(self.active), ((self.shards[t], part) for t, part in parts))

    def would_lose_bits(self, leaving: Selected) -> bool:
        """Whether dropping these masters loses precision."""
        return any(map(self._loses_bits, self.by_shard(leaving)))

    def likely_rounded_away(self, leaving: Selected) -> list[str]:
        """The leaving tensors that have moved so little that rounding to the nearest weight loses most of it."""
        names = []
        for cohort in self.store.active:
            group = self.optimizer.param_groups[cohort.group]
            # Adam moves a weight by at most about the learning rate in a step.
            distance = cohort.steps * max(float(group.get(key) or 0) for key in ("lr", "initial_lr"))
            distance *= self.store.rates.scale(cohort)
            for shard in filter(self._loses_bits, cohort.pieces):
                if shard.info in leaving and 0 < distance < _TYPICAL_WEIGHT * torch.finfo(shard.weights.dtype).eps:
                    names.append(shard.name)
        return names

    # The parts of a switch

    def round_stochastically(self, leaving: Selected, step: int) -> dict[Shard, Part]:
        """Round the masters that are about to be dropped into their weights. Returns the parts that changed.

        Those masters must have followed all edits.
        """
        rounded = {shard: part for shard, part in self.by_shard(leaving).items() if self._loses_bits(shard)}
        for cohort in self.store.active:
            for piece in lay_out(intersect(cohort.parts, rounded))[0].values():
                round_into_weights(cohort, piece, step)
        mark_seen(rounded)
        return rounded

    def undo_rounding(self, leaving: Selected) -> None:
        """Round to the nearest again, where the masters are still there."""
        for cohort in self.store.active:
            for shard, piece in cohort.pieces.items():
                if shard.info in leaving:
                    unpack(piece.of(cohort.master), piece.table, shard.weights)

    def free_gradients(self, keep_slots: bool) -> None:
        if self.host_gradients:
            self.host_gradients.clear()
        if not keep_slots:
            self.slots.clear()

    def freeze(self, leaving: Selected, on_freeze: Fate) -> None:
        self.store.leave(self.by_shard(leaving), on_freeze)
        self.active = subtract(self.active, leaving)

    def discard(self, tensors: Iterable[TensorInfo]) -> None:
        """Free all state of these tensors, also what was kept or parked."""
        self.freeze({tensor: Part.whole(self.shards[tensor].shape) for tensor in tensors}, "drop")

    def follow_model(self, catalog: Catalog, shard: Callable[[TensorInfo], Shard]) -> None:
        """The tensors that were removed or resized must have no state."""
        known = {tensor: old for tensor, old in self.shards.items() if old.shape == tensor.shape}
        self.shards = {tensor: known.get(tensor) or shard(tensor) for tensor in catalog}
        self._by_param = {shard.param: shard for shard in self.shards.values()}
        self.active = catalog.ordered(self.active)

    def thaw(self, resuming: Selected, joining: Selected, groups: Mapping[TensorInfo, int], late: bool) -> None:
        """``resuming`` has state that was kept or parked, and ``joining`` gets fresh state in its param group."""
        self.store.resume(self.by_shard(resuming), late)
        self.store.join(self.by_shard(joining), groups, late)
        mark_seen([self.shards[tensor] for tensor in (resuming.keys() | joining.keys()) - self.active.keys()])

    def keep_everything(self) -> None:
        """Freezes all that trains, and keeps its state. It allocates nothing."""
        self.store.leave(self.by_shard(self.store.active_parts()), "keep")
        self.free_gradients(keep_slots=False)
        self.active = {}

    def cover(self, target: Selected, groups: Mapping[TensorInfo, int], late: bool) -> None:
        """Give fresh state to whatever of ``target`` no active cohort has."""
        self.store.join(self.by_shard(subtract(target, self.store.active_parts())), groups, late)

    def activate(self, target: Selected) -> None:
        """Give slots to ``target``, which the active cohorts must already cover."""
        self.active = target
        self.slots.lay_out(self.by_shard(target))
        if self.host_gradients:
            self.host_gradients.allocate()

    def add_gradient(self, shard: Shard, gradient: torch.Tensor, is_last: bool) -> None:
        """Add a reduced gradient to its slot. ``is_last`` says that the window will probably bring no other.

        Under offload, synchronize the present stream before the host uses a slot.
        """
        total = self.slots.add(shard, gradient)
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

    def _loses_bits(self, shard: Shard) -> bool:
        return shard.weights.dtype.itemsize < self.store.master_dtype.itemsize
