"""The update: slots -> inner optimizer -> weights, one cohort at a time."""

from __future__ import annotations

from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from .. import compat, ops
from .cohort import Cohort
from .cohort_store import CohortStore
from .gradient_slots import GradientSlots


class Updater:
    """Runs the inner optimizer on this rank's cohorts, once in each optimizer step that is not skipped."""

    def __init__(self, store: CohortStore, slots: GradientSlots, keeps_scratch: bool) -> None:
        """``keeps_scratch`` is for offload: the host has no caching allocator, and fresh pages are slow."""
        self._store = store
        self._slots = slots
        self._keeps_scratch = keeps_scratch
        self.scratch: torch.Tensor | None = None

    def update(self, scale: float) -> None:
        """Step every active cohort with its gradient times ``scale``."""
        self._store.follow_edits()
        cohorts = self._store.active
        scratch = self.scratch
        if scratch is None:
            largest = max(cohort.master.numel() for cohort in cohorts)
            scratch = torch.empty(largest, dtype=self._store.master_dtype, device=self._store.memory.device)
            self.scratch = scratch if self._keeps_scratch else None
        for cohort in cohorts:
            cohort.steps += 1
            if cohort.master.numel():
                gradient = scratch[: cohort.master.numel()]
                for shard, piece in cohort.pieces.items():
                    ops.gather(self._slots[shard], piece.table, piece.of(gradient))
                _step(cohort, gradient, scale)
                cohort.write_weights()
            for shard in cohort.pieces:
                shard.mark_seen()
        if not get_accelerator().is_synchronized_device():
            # The all-gather stream does not wait for this one, and the host may still be sending masters.
            get_accelerator().current_stream().synchronize()


def _step(cohort: Cohort, gradient: torch.Tensor, scale: float) -> None:
    optimizer: Any = cohort.optimizer
    options = {}
    if scale != 1.0:
        if compat.scales_in_kernel(optimizer) and gradient.dtype == torch.float32:
            options["grad_scale"] = scale  # saves a pass over host memory
        else:
            gradient.mul_(scale)
    if isinstance(optimizer, torch.optim.Adagrad) and not cohort.state:
        # The Adagrad of torch 2.10 makes state only in its constructor.
        settings = {key: optimizer.defaults[key] for key in ("initial_accumulator_value", "fused")}
        cohort.state.update(torch.optim.Adagrad([cohort.param], **settings).state[cohort.param])
    # One tensor a call: FusedAdam would use the last tensor's step count for all.
    group = optimizer.param_groups[cohort.group]
    if "step" in group:  # apex and others count calls there, and we make one for each cohort
        done = cohort.steps - 1
        group["step"] = group["step"].fill_(done) if torch.is_tensor(group["step"]) else done
    group["params"], cohort.param.grad = [cohort.param], gradient
    try:
        optimizer.step(**options)
    finally:
        group["params"], cohort.param.grad = [], None
    # Some optimizers keep the gradient itself as their first momentum, and the scratch buffer is about to be reused.
    for key, value in cohort.moments().items():
        if value.data_ptr() == gradient.data_ptr():
            cohort.state[key] = value.clone()
