"""Hands the engine's ``save_checkpoint`` and ``load_checkpoint`` to our checkpoint format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import compat
from ..checkpoint.engine.inference import load_weights, save_weights
from ..checkpoint.engine.locating import LoadOptions
from ..checkpoint.engine.snapshot import SaveOptions
from ..checkpoint.storage.directory import holds_our_format
from ..config.block import BLOCK_PATH, ExtConfig
from ..config.given import is_given
from ..errors import CheckpointError
from ..training.job import job_of
from .deepspeed_config import block_of


def save_checkpoint(original: Callable, engine: compat.Engine, *args: Any, **kwargs: Any) -> Any:
    if job_of(engine.optimizer):
        engine.optimizer._checkpointer.save(SaveOptions(engine, *args, **kwargs))
    elif _only_infers(engine) and compat.config_of(engine).zero_config.stage == 3:  # DeepSpeed's own save fails there
        save_weights(engine, SaveOptions(engine, *args, **kwargs))
    else:
        return original(engine, *args, **kwargs)
    return True


def load_checkpoint(
    original: Callable, engine: compat.Engine, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if job_of(engine.optimizer):
        return engine.optimizer._checkpointer.load(LoadOptions(load_dir, tag, *args, **kwargs))
    block, is_ours = block_of(compat.config_of(engine)), holds_our_format(load_dir, tag)
    # With the block, no checkpoint goes to DeepSpeed's loader, which runs the code in its pickles.
    if _only_infers(engine) and (is_ours or block is not None or is_given()):
        check_base = (block or ExtConfig()).checkpoint.check_base
        return load_weights(engine, LoadOptions(load_dir, tag, *args, **kwargs), check_base)
    if not is_ours:
        return original(engine, load_dir, tag, *args, **kwargs)
    raise CheckpointError(
        f"resuming from {load_dir} needs an engine with an optimizer and a {BLOCK_PATH} block. For the weights alone, "
        "use an engine with no optimizer, deepspeed_ext.checkpoint.read_state_dict or deepspeed-ext export"
    )


def _only_infers(engine: compat.Engine) -> bool:
    return engine.optimizer is None or compat.is_inference_only(engine.optimizer)
