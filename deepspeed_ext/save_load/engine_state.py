"""The small state around the optimizer: counters, param groups, loss scaler, schedulers and the data sampler."""

from __future__ import annotations

from typing import Any

from ..checkpoint.schema import Counters
from ..errors import CheckpointError
from .context import Job

SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def counters(job: Job) -> Counters:
    engine = job.engine
    window = engine.gradient_accumulation_steps()
    # An open window's gradients are not saved, so a resume begins that window again.
    unsaved = engine.micro_steps % window if job.switcher.window.received else 0
    return Counters(
        global_steps=engine.global_steps,
        global_samples=engine.global_samples,
        skipped_steps=engine.skipped_steps,
        micro_steps=engine.micro_steps - unsaved,
        gradient_accumulation_steps=window,
    )


def restore_counters(job: Job, saved: Counters) -> None:
    engine = job.engine
    window = engine.gradient_accumulation_steps()
    engine.global_steps = saved.global_steps
    engine.global_samples = saved.global_samples
    engine.skipped_steps = saved.skipped_steps
    same_window = saved.gradient_accumulation_steps == window
    engine.micro_steps = saved.micro_steps if same_window else saved.global_steps * window


def capture(job: Job) -> dict[str, Any]:
    groups = job.optimizer.param_groups
    return {
        "param_groups": [group_options(group) for group in groups],
        "loss_scaler": scaler_state(job.zero.loss_scaler),
        **{name: holder.state_dict() for name, holder in holders(job).items()},
    }


def group_options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def scaler_state(scaler: Any) -> dict[str, Any] | None:
    """A static scale is a setting, and not state."""
    return {field: getattr(scaler, field) for field in SCALER_FIELDS} if scaler.dynamic else None


def restore_scaler(job: Job, saved: dict[str, Any] | None) -> None:
    if saved is not None and job.zero.loss_scaler.dynamic:
        for field in SCALER_FIELDS:
            setattr(job.zero.loss_scaler, field, saved[field])


def holders(job: Job) -> dict[str, Any]:
    """The engine's objects that have a ``state_dict`` of their own."""
    engine = job.engine
    samples = engine.training_dataloader is not None and engine.curriculum_learning_enabled()
    found = {
        "lr_scheduler": engine.lr_scheduler,
        "random_ltd": engine.random_ltd_scheduler if engine.random_ltd_enabled() else None,
        "data_sampler": engine.training_dataloader.data_sampler if samples else None,
    }
    return {name: holder for name, holder in found.items() if holder is not None}


def try_scheduler(job: Job, saved: Any) -> None:
    """See that the scheduler takes this state, and leave it and the learning rates as they were."""
    scheduler = job.engine.lr_scheduler
    hint = "pass load_lr_scheduler_states=False to keep the scheduler as it is"
    if saved is None:
        raise CheckpointError(f"the engine has a learning-rate scheduler and the checkpoint has none; {hint}")
    own, groups = scheduler.state_dict(), [dict(group) for group in job.optimizer.param_groups]
    attributes = set(vars(scheduler))
    try:
        scheduler.load_state_dict(saved)
    except Exception as error:
        raise CheckpointError(f"{type(scheduler).__name__} refuses the saved state with {error!r}; {hint}") from error
    finally:
        scheduler.load_state_dict(own)
        for added in vars(scheduler).keys() - attributes:
            delattr(scheduler, added)
        for group, before in zip(job.optimizer.param_groups, groups, strict=True):
            group.update(before)
