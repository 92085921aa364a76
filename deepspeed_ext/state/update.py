"""Takes the gradients from the slots to the update rule, and the updated masters to the weights."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from deepspeed.accelerator import get_accelerator

from .. import compat, ops
from ..selection import Part
from .assembly import assembled
from .checksums import Comparison
from .cohort import Cohort, Gradients, WholeCohort
from .cohort_store import CohortStore
from .gradient_slots import GradientSlots, norm
from .host_gradients import HostGradients
from .inner_optimizer import only_state_of
from .lineup import Lineup
from .shard import Shard, mark_seen


class Updater:
    """Runs the update rule on this rank's cohorts, once in each optimizer step that is not skipped."""

    def __init__(self, store: CohortStore, slots: GradientSlots, on_host: HostGradients | None, lineup: Lineup) -> None:
        self._store, self._lineup = store, lineup
        self._slots = slots
        self._on_host = on_host

    def squared_norms(self, shards: Collection[Shard], parts: Iterable[tuple[Shard, Part]]) -> torch.Tensor:
        """The squared norm of this rank's share of each gradient, and then of each part of one."""
        if self._on_host:
            norms = list(map(self._on_host.norms().__getitem__, shards))
        else:
            self._slots.mask()
            norms = [norm(self._slots[shard]) for shard in shards]
        norms += [self._slots.norm_of(shard, part) for shard, part in parts]
        device = compat.current_device()
        total = torch.zeros(len(norms), dtype=compat.norm_dtype(), device=device)
        for place in {value.device for value in norms}:
            zero = torch.zeros((), dtype=total.dtype, device=place)
            there = torch.stack([value if value.device == place else zero for value in norms])
            total += there.to(device, non_blocking=True)
        return total.square_()

    def update(self, scale: float, edits: Comparison[Shard]) -> None:
        """Step every active cohort with its gradient times ``scale``. Call it inside ``Coordinator.together``.

        ``wait_for_weights`` must follow.
        """
        store = self._store
        store.follow_edits(found=edits)
        store.count_step()
        for gradients in self._batches():
            with self._calling(gradients, gradients) as own:
                store.rule.step(own, scale, store.rates, self._lineup.arrange)
            for cohort, gradient in gradients.items():
                cohort.write_weights(scratch=gradient)
        self._after_writing()

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Inside the block the param groups hold all that trains. As ``update``, it writes the masters afterwards."""
        store, groups = self._store, self._store.rule.optimizer.param_groups
        store.follow_edits()
        held = [c for c in store.active if (c.is_held if isinstance(c, WholeCohort) else c.master.numel())]
        # A method may also go through the optimizer's state, where it must find only what it may edit.
        with self._calling(store.active, {}), only_state_of(store.rule.optimizer, [cohort.key for cohort in held]):
            for cohort in held:
                store.rule.start_state(cohort)
            for index, group in enumerate(groups):
                self._lineup.arrange(group, index, [cohort for cohort in held if cohort.group == index])
            yield
        for cohort in store.active:
            cohort.write_weights()
        self._after_writing()
        self.wait_for_weights()

    def wait_for_weights(self) -> None:
        """The all-gather stream does not wait for the present one, and the host may still be sending weights."""
        if not get_accelerator().is_synchronized_device():
            get_accelerator().current_stream().synchronize()

    @contextmanager
    def _calling(self, cohorts: Iterable[Cohort], gradients: Gradients) -> Iterator[Gradients]:
        named = [
            (group, group["param_names"]) for group in self._store.rule.optimizer.param_groups if "param_names" in group
        ]
        try:
            self._lineup.begin()
            with assembled(cohorts, gradients, self._store.confirm) as own:
                yield own
        finally:
            self._lineup.end()
            for group, names in named:
                group["param_names"] = names

    def _after_writing(self) -> None:
        mark_seen({shard for cohort in self._store.active for shard in cohort.pieces})

    def _batches(self) -> Iterator[Gradients]:
        store = self._store
        batches = store.rule.batches(store.active)
        if self._on_host:
            staged = self._on_host.take()
            yield from ({cohort: staged[cohort] for cohort in batch} for batch in batches)
            return
        sizes = [[cohort.master.numel() for cohort in batch] for batch in batches]
        scratch = torch.empty(max(map(sum, sizes)), dtype=store.master_dtype, device=store.memory.device)
        for batch, own in zip(batches, sizes, strict=True):
            gradients = dict(zip(batch, scratch[: sum(own)].split(own) if own else (), strict=True))
            for cohort, gradient in gradients.items():
                for shard, piece in cohort.pieces.items():
                    ops.gather(self._slots[shard], self._slots.table_of(piece), piece.of(gradient))
            yield gradients
