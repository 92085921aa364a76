"""Hands the engine's ``save_checkpoint`` and ``load_checkpoint`` to our checkpoint format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import compat
from ..checkpoint.directory import holds_our_format
from ..config import BLOCK_PATH, ExtConfig
from ..errors import CheckpointError
from ..save_load.checkpointer import options_of
from ..save_load.inference import load_weights
from ..switching.job import job_of
from .deepspeed_config import block_of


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
