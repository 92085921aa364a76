"""The small state around the optimizer: counters, param groups, loss scaler, schedulers and the data sampler."""

from __future__ import annotations

from typing import Any

from .. import compat
from ..checkpoint.schema import Counters
from ..errors import CheckpointError
from ..switching.job import TrainingJob


def counters(job: TrainingJob) -> Counters:
    engine = job.engine
    window = engine.gradient_accumulation_steps()
    # An open window's gradients are not saved, so a resume begins that window again.
    unsaved = engine.micro_steps % window if job.window.is_open else 0
    return Counters(
        global_steps=engine.global_steps,
        global_samples=engine.global_samples,
        skipped_steps=engine.skipped_steps,
        micro_steps=engine.micro_steps - unsaved,
        gradient_accumulation_steps=window,
    )


def restore_counters(job: TrainingJob, saved: Counters) -> None:
    engine = job.engine
    window = engine.gradient_accumulation_steps()
    engine.global_steps = saved.global_steps
    engine.global_samples = saved.global_samples
    engine.skipped_steps = saved.skipped_steps
    same_window = saved.gradient_accumulation_steps == window
    engine.micro_steps = saved.micro_steps if same_window else saved.global_steps * window


def capture(job: TrainingJob) -> dict[str, Any]:
    groups = job.state.optimizer.param_groups
    return {
        "param_groups": [group_options(group) for group in groups],
        "loss_scaler": compat.loss_scaler_state(job.backend.loss_scaler),
        **{name: member.state_dict() for name, member in compat.stateful_members(job.engine).items()},
    }


def group_options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def try_scheduler(job: TrainingJob, saved: Any) -> None:
    """Check that the scheduler accepts this state, and leave it and the learning rates as they were."""
    scheduler = job.engine.lr_scheduler
    hint = "pass load_lr_scheduler_states=False to keep the scheduler as it is"
    if saved is None:
        raise CheckpointError(f"the engine has a learning-rate scheduler and the checkpoint has none; {hint}")
    own, groups = scheduler.state_dict(), [dict(group) for group in job.state.optimizer.param_groups]
    attributes = set(vars(scheduler))
    try:
        scheduler.load_state_dict(saved)
    except Exception as error:
        raise CheckpointError(f"{type(scheduler).__name__} refuses the saved state with {error!r}; {hint}") from error
    finally:
        scheduler.load_state_dict(own)
        for added in vars(scheduler).keys() - attributes:
            delattr(scheduler, added)
        for group, before in zip(job.state.optimizer.param_groups, groups, strict=True):
            group.update(before)
