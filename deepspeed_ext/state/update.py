"""The update: slots -> inner optimizer -> weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import FusedAdam

from .. import compat, ops
from .cohort import Cohort
from .cohort_store import CohortStore
from .gradient_slots import GradientSlots, norm
from .host_gradients import HostGradients
from .inner_optimizer import nested_optimizers
from .optimizer_traits import may_step_in_parts
from .rates import Rates
from .shard import Shard

Gradients = Mapping[Cohort, torch.Tensor]


class Updater:
    """Runs the inner optimizer on this rank's cohorts, once in each optimizer step that is not skipped."""

    def __init__(self, store: CohortStore, slots: GradientSlots, on_host: HostGradients | None) -> None:
        self._store = store
        self._slots = slots
        self._on_host = on_host

    def squared_norms(self, shards: Collection[Shard], device: torch.device) -> torch.Tensor:
        """That of this rank's part of each trainable tensor's gradient. It is not finite if any element is not."""
        if self._on_host:
            norms = list(map(self._on_host.norms().__getitem__, shards))
        else:
            self._slots.mask()
            norms = [norm(self._slots[shard]) for shard in shards]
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
    with _in_their_groups(optimizer, gradients), _at_their_rates(optimizer, rates, gradients):
        optimizer.step(**options)
    # Some optimizers keep the gradient itself as their first momentum, and its memory is about to be reused.
    for cohort, gradient in gradients.items():
        for key, value in cohort.moments().items():
            if value.data_ptr() == gradient.data_ptr():
                cohort.state[key] = value.clone()


@contextmanager
def _in_their_groups(optimizer: torch.optim.Optimizer, gradients: Gradients) -> Iterator[None]:
    """Between steps the param groups are empty. Inside the block they hold these cohorts, with their gradients.

    An optimizer that has one step count for a group gets a copy of the group for each further count.
    """
    groups, count = optimizer.param_groups, len(optimizer.param_groups)
    # FusedAdam has a count for each tensor, but uses and advances only that of a group's last one.
    alone = any(isinstance(part, FusedAdam) for part in nested_optimizers(optimizer).values())
    homes: dict[int, dict[object, dict[str, Any]]] = defaultdict(dict)
    try:
        for cohort, gradient in gradients.items():
            group, own = groups[cohort.group], homes[cohort.group]
            key = cohort if alone else cohort.steps if "step" in group else None
            if key not in own:
                if own:
                    groups.append(group := {**group, "params": []})
                own[key] = group
                if "step" in group:  # as in apex
                    done = cohort.steps - 1
                    group["step"] = torch.full_like(group["step"], done) if torch.is_tensor(group["step"]) else done
            own[key]["params"].append(cohort.param)
            cohort.param.grad = gradient
        yield
    finally:
        del groups[count:]
        for cohort in gradients:
            groups[cohort.group]["params"], cohort.param.grad = [], None


@contextmanager
def _at_their_rates(optimizer: torch.optim.Optimizer, rates: Rates, cohorts: Iterable[Cohort]) -> Iterator[None]:
    """Moves cohorts with a rate of their own into copies of their groups, which ``_in_their_groups`` takes away."""
    shares: dict[torch.Tensor, float] = {c.param: share for c in cohorts if (share := rates.share(c)) != 1}

    def regroup(*_: object) -> None:
        for group in list(optimizer.param_groups):
            by_share = defaultdict(list)
            for param in group["params"]:
                by_share[shares.pop(param, 1)].append(param)  # a subclass's step may run the hooks twice
            group["params"] = by_share.pop(1, [])
            optimizer.param_groups.extend(
                {**group, "params": own, "lr": group["lr"] * s} for s, own in by_share.items()
            )

    if shares and getattr(type(optimizer).step, "hooked", False):
        # As the last of the hooks, since one before it may set the rate.
        with optimizer.register_step_pre_hook(regroup):
            yield
    else:
        if shares:
            regroup()
        yield
