"""The small state around the optimizer: counters, param groups, loss scaler, schedulers and the data sampler."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any

import torch

from ... import compat
from ...errors import CheckpointError
from ...selection import by_name
from ...state.inner_optimizer import group_options, has_own_state, own_state
from ...state.placement import Placement
from ...training.adapter_flags import remembered_flags
from ...training.job import TrainingJob
from ..format.object_state import from_plain, to_plain
from ..format.schema import Counters


def counters_of(engine: compat.Engine, unfinished_micro_steps: int = 0) -> Counters:
    """Returns the counters as they were when the open window began, ``unfinished_micro_steps`` ago."""
    return Counters(
        global_steps=engine.global_steps,
        global_samples=engine.global_samples,
        skipped_steps=engine.skipped_steps,
        micro_steps=engine.micro_steps - unfinished_micro_steps,
        gradient_accumulation_steps=engine.gradient_accumulation_steps(),
    )


def restore_counters(engine: compat.Engine, saved: Counters) -> None:
    window = engine.gradient_accumulation_steps()
    engine.global_steps = saved.global_steps
    engine.global_samples = saved.global_samples
    engine.skipped_steps = saved.skipped_steps
    same_window = saved.gradient_accumulation_steps == window
    engine.micro_steps = saved.micro_steps if same_window else saved.global_steps * window


def around_optimizer(job: TrainingJob) -> dict[str, Any]:
    """Returns the optimizer's state that belongs to no cohort. It may hold any object."""
    optimizer = job.state.optimizer
    return {
        "param_groups": [group_options(group) for group in optimizer.param_groups],
        "first_groups": job.index.first_groups,
        "order": list(by_name(job.index.groups)) if job.state.rule.placement is Placement.EVERY_RANK else [],
        "optimizer": own_state(optimizer) if has_own_state(optimizer) else None,
        "scalars_on_host": _scalars_on_host(job),
        "loss_scaler": compat.loss_scaler_state(job.backend.zero.loss_scaler),
        "adapter_flags": remembered_flags({tensor.name: tensor.param for tensor in job.index.catalog}),
    }


def capture(job: TrainingJob) -> dict[str, Any]:
    """Returns the ``engine`` value of a rank's index, as plain data."""
    model, state = job.engine.module, around_optimizer(job)
    for name in ("param_groups", "optimizer"):
        state[name] = to_plain(state[name], name, job.state.optimizer, model)
    for name, member in compat.stateful_members(job.engine).items():
        state[name] = to_plain(member.state_dict(), name, member, model)
    return state


def load_member(job: TrainingJob, name: str, saved: Any) -> None:
    member = compat.stateful_members(job.engine)[name]
    member.load_state_dict(from_plain(saved, name, member.state_dict(), member, job.engine.module))


def _scalars_on_host(job: TrainingJob) -> dict[str, bool]:
    """Tells which of the optimizer's scalars are on the host. Only a run that trains on a device can tell."""
    if job.state.memory.device.type == "cpu":
        return {}
    entries = (entry for cohort in job.state.store.cohorts for entry in cohort.state.other.items())
    return {key: value.is_cpu for key, value in entries if torch.is_tensor(value) and not value.dim()}


def try_scheduler(job: TrainingJob, saved: Any) -> None:
    """Check that the scheduler accepts this state, and leave it and the learning rates as they were."""
    scheduler = job.engine.lr_scheduler
    hint = "pass load_lr_scheduler_states=False to keep the scheduler as it is"
    if saved is None:
        raise CheckpointError(f"the engine has a learning-rate scheduler and the checkpoint has none; {hint}")
    own, groups = scheduler.state_dict(), [dict(group) for group in job.state.optimizer.param_groups]
    attributes = set(vars(scheduler))
    # A loader may write into an object that the scheduler holds, and so into `own`.
    before_trial = copy.deepcopy(to_plain(own, "lr_scheduler", scheduler, job.engine.module))
    try:
        load_member(job, "lr_scheduler", saved)
    except CheckpointError as error:
        raise CheckpointError(f"{error}; or {hint}") from error
    except Exception as error:
        raise CheckpointError(f"{type(scheduler).__name__} refuses the saved state with {error!r}; {hint}") from error
    finally:
        with suppress(Exception):
            load_member(job, "lr_scheduler", before_trial)
        scheduler.load_state_dict(own)
        for added in vars(scheduler).keys() - attributes:
            delattr(scheduler, added)
        for group, before in zip(job.state.optimizer.param_groups, groups, strict=True):
            group.update(before)
