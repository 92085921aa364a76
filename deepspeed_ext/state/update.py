"""The update: slots -> inner optimizer -> weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from .. import compat, ops
from .cohort_store import CohortStore
from .gradient_slots import GradientSlots, norm
from .host_gradients import HostGradients
from .optimizer_traits import may_step_in_parts
from .rates import Rates
from .shard import Shard
from .step_groups import Gradients, in_their_groups


class Updater:
    """Runs the inner optimizer on this rank's cohorts, once in each optimizer step that is not skipped."""

    def __init__(self, store: CohortStore, slots: GradientSlots, on_host: HostGradients | None) -> None:
        self._store = store
        self._slots = slots
        self._on_host = on_host

    def squared_norms(self, shards: Collection[Shard]) -> torch.Tensor:
        """That of this rank's part of each trainable tensor's gradient. It is not finite if any element is not."""
        if self._on_host:
            norms = list(map(self._on_host.norms().__getitem__, shards))
        else:
            self._slots.mask()
            norms = [norm(self._slots[shard]) for shard in shards]
        device = get_accelerator().current_device_name()
        total = torch.zeros(len(norms), dtype=compat.norm_dtype(), device=device)
        for place in {value.device for value in norms}:  # one copy from each, since a copy waits
            zero = torch.zeros((), dtype=total.dtype, device=place)
            total += torch.stack([value if value.device == place else zero for value in norms]).to(device)
        return total.square_()

    def update(self, scale: float) -> None:
        """Step every active cohort with its gradient times ``scale``."""
        store = self._store
        store.follow_edits()
        for cohort in store.active:
            store.rates.count_step(cohort)
        for gradients in self._batches():
            _step(store.optimizer, store.rates, gradients, scale)
            for cohort, gradient in gradients.items():
                cohort.write_weights(scratch=gradient)
        for cohort in store.active:
            for shard in cohort.pieces:
                shard.mark_seen()
        if not get_accelerator().is_synchronized_device():
            # The all-gather stream does not wait for this one, and the host may still be sending weights.
            get_accelerator().current_stream().synchronize()

    def _batches(self) -> Iterator[Gradients]:
        """One for each call of the optimizer. A cohort at a time bounds the temporary memory, where that is safe."""
        store = self._store
        cohorts = [cohort for cohort in store.active if cohort.master.numel()]
        # Even a rank that holds nothing makes a call, since a hook or a scheduler may count them.
        batches = [[cohort] for cohort in cohorts] if cohorts and may_step_in_parts(store.optimizer) else [cohorts]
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


def _step(optimizer: Any, rates: Rates, gradients: Gradients, scale: float) -> None:
    options = {}
    if scale != 1.0:
        if compat.scales_in_kernel(optimizer) and all(value.dtype == torch.float32 for value in gradients.values()):
            options["grad_scale"] = scale  # saves a pass over host memory
        else:
            for gradient in gradients.values():
                gradient.mul_(scale)
    for cohort in gradients:
        if isinstance(optimizer, torch.optim.Adagrad) and not cohort.state:
            # The Adagrad of torch 2.10 makes state only in its constructor.
            settings = {key: optimizer.defaults[key] for key in ("initial_accumulator_value", "fused")}
            cohort.state.update(torch.optim.Adagrad([cohort.param], **settings).state[cohort.param])
    with in_their_groups(optimizer, rates, gradients):
        optimizer.step(**options)
    # Some optimizers keep the gradient itself as their first momentum, and its memory is about to be reused.
    for cohort, gradient in gradients.items():
        for key, value in cohort.moments().items():
            if value.data_ptr() == gradient.data_ptr():
                cohort.state[key] = value.clone()
