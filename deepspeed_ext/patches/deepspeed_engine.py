"""Our changes to the methods of a running ``DeepSpeedEngine``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from .. import compat
from ..checkpoint.adapters import adapter_names
from ..checkpoint.directory import holds_our_format
from ..config import BLOCK_PATH, ExtConfig
from ..errors import CheckpointError
from ..save_load.checkpointer import options_of
from ..save_load.inference import load_weights
from ..switching.backward_pass import run_backward
from ..switching.job import TrainingJob, job_of
from ..switching.requires_grad import set_flag
from .deepspeed_config import block_of


def backward(original: Callable, engine: compat.Engine, loss: Any, *args: Any, **kwargs: Any) -> Any:
    if job := job_of(engine.optimizer):
        return run_backward(
            job, loss, lambda checked: compat.engine_backward(original, engine, checked, *args, **kwargs)
        )
    return original(engine, loss, *args, **kwargs)


def step(original: Callable, engine: compat.Engine, *args: Any, **kwargs: Any) -> Any:
    """A step that we refuse can be tried again, and one that fails after the update cannot."""
    job = job_of(engine.optimizer)
    if job is None:
        return original(engine, *args, **kwargs)
    updates = job.updates
    try:
        result = original(engine, *args, **kwargs)
        if job.updates != updates:
            job.report_step()
        return result
    except BaseException as error:
        if job.updates != updates:  # a scheduler has raised, say, and a second call would step again
            job.condition.damage = f"engine.step() failed after the update with {error!r}"
        compat.abandon_step(engine)
        raise


def destroy(original: Callable, engine: compat.Engine) -> None:
    """It also runs when an engine is collected, long after another may have taken over the model."""
    if job_of(vars(engine).get("optimizer")) is None:
        original(engine)
    elif not compat.is_destroyed(engine):
        original(engine)
        compat.remove_engine_hooks(engine)
    compat.mark_destroyed(engine)


def save_checkpoint(original: Callable, engine: compat.Engine, *args: Any, **kwargs: Any) -> Any:
    if job_of(engine.optimizer):
        return engine.optimizer._checkpointer.save(*args, **kwargs)
    return original(engine, *args, **kwargs)


def load_checkpoint(
    original: Callable, engine: compat.Engine, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if job_of(engine.optimizer):
        return engine.optimizer._checkpointer.load(load_dir, tag, *args, **kwargs)
    if not holds_our_format(load_dir, tag):
        return original(engine, load_dir, tag, *args, **kwargs)
    if engine.optimizer is None or compat.is_inference_only(engine.optimizer):
        settings = (block_of(compat.config_of(engine)) or ExtConfig()).checkpoint
        return load_weights(engine, settings, load_dir, None if tag is None else str(tag), options_of(*args, **kwargs))
    raise CheckpointError(
        f"resuming from {load_dir} needs an engine with an optimizer and a {BLOCK_PATH} block. For the weights alone, "
        "use an engine with no optimizer, deepspeed_ext.checkpoint.read_state_dict or deepspeed-ext export"
    )


def consolidated_state_dict(original: Callable, engine: compat.Engine, exclude_frozen_parameters: bool = False) -> Any:
    """Trainer saves PEFT models through it."""
    job = job_of(engine.optimizer)
    if job is None:
        return original(engine, exclude_frozen_parameters)
    job.switcher.follow_model()
    with _flagging_what_has_trained(job) if exclude_frozen_parameters else nullcontext():
        return original(engine, exclude_frozen_parameters)


def module_state_dict(
    original: Callable,
    engine: compat.Engine,
    destination: Any = None,
    prefix: str = "",
    keep_vars: bool = False,
    exclude_frozen_parameters: bool = False,
) -> Any:
    """``save_16bit_model`` goes through it below stage 3."""
    job = job_of(engine.optimizer)
    with _flagging_what_has_trained(job) if job and exclude_frozen_parameters else nullcontext():
        return original(engine, destination, prefix, keep_vars, exclude_frozen_parameters)


@contextmanager
def _flagging_what_has_trained(job: TrainingJob) -> Iterator[None]:
    """DeepSpeed excludes frozen parameters by their flags, and would leave out what trained earlier."""
    model = job.engine.module
    kept = {job.state.shards[name].param for name in job.switcher.non_base}
    kept.update(map(model.get_parameter, adapter_names(model)))
    hidden = [param for param in kept if not param.requires_grad and param.is_floating_point()]
    for param in hidden:
        set_flag(param, True)
    try:
        yield
    finally:
        for param in hidden:
            set_flag(param, False)
