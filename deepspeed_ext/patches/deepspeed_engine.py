"""Our changes to the methods of a running ``DeepSpeedEngine``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import compat
from ..checkpoint.adapters import adapter_names
from ..checkpoint.directory import holds_our_format
from ..config import BLOCK_PATH
from ..errors import CheckpointError, DeepSpeedExtError
from ..switching.job import job_of
from ..switching.requires_grad import set_flag


def step(original: Callable, engine: compat.Engine, *args: Any, **kwargs: Any) -> Any:
    """A step that we refuse can be tried again."""
    try:
        return original(engine, *args, **kwargs)
    except DeepSpeedExtError:
        compat.abandon_step(engine)
        raise


def save_checkpoint(original: Callable, engine: compat.Engine, *args: Any, **kwargs: Any) -> Any:
    if job_of(engine.optimizer):
        return engine.optimizer._checkpointer.save(*args, **kwargs)
    return original(engine, *args, **kwargs)


def load_checkpoint(
    original: Callable, engine: compat.Engine, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if job_of(engine.optimizer):
        return engine.optimizer._checkpointer.load(load_dir, tag, *args, **kwargs)
    if holds_our_format(load_dir, tag):
        raise CheckpointError(
            f"the checkpoint in {load_dir} needs an engine with an optimizer and a {BLOCK_PATH} block. For the weights "
            "alone, use deepspeed_ext.checkpoint.read_state_dict or deepspeed-ext export"
        )
    return original(engine, load_dir, tag, *args, **kwargs)


def consolidated_state_dict(original: Callable, engine: compat.Engine, exclude_frozen_parameters: bool = False) -> Any:
    """Trainer saves PEFT models through it. DeepSpeed goes by the flags, and would leave out what trained earlier."""
    job = job_of(engine.optimizer)
    if job is None:
        return original(engine, exclude_frozen_parameters)
    job.switcher.follow_model()
    kept = job.switcher.non_base | adapter_names(engine.module) if exclude_frozen_parameters else ()
    params = (job.state.shards[name].param for name in kept)
    hidden = [param for param in params if not param.requires_grad and param.is_floating_point()]
    for param in hidden:
        set_flag(param, True)
    try:
        return original(engine, exclude_frozen_parameters)
    finally:
        for param in hidden:
            set_flag(param, False)
