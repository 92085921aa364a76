"""Our changes to the engine's saves and loads: our checkpoint format, and state dicts with all that has trained."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from .. import compat
from ..checkpoint.engine.inference import load_weights, save_weights
from ..checkpoint.engine.locating import LoadOptions
from ..checkpoint.engine.snapshot import SaveOptions
from ..checkpoint.storage.directory import holds_our_format
from ..config.block import BLOCK_PATH, ExtConfig
from ..config.given import is_given
from ..errors import CheckpointError
from ..model.adapters import adapter_names
from ..model.requires_grad import set_flag
from ..training.interruption import in_step_with_other_ranks
from ..training.job import TrainingJob, job_of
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


def consolidated_state_dict(original: Callable, engine: compat.Engine, exclude_frozen_parameters: bool = False) -> Any:
    """Trainer saves PEFT models through this method."""
    job = job_of(engine.optimizer)
    if job is None:
        return original(engine, exclude_frozen_parameters)
    with in_step_with_other_ranks(job, "gathering the model"):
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
    """``save_16bit_model`` calls this method below stage 3."""
    job = job_of(engine.optimizer)
    with _flagging_what_has_trained(job) if job and exclude_frozen_parameters else nullcontext():
        return original(engine, destination, prefix, keep_vars, exclude_frozen_parameters)


@contextmanager
def _flagging_what_has_trained(job: TrainingJob) -> Iterator[None]:
    """Turns on the flags of weights that trained earlier, since DeepSpeed excludes frozen ones by their flags."""
    model = job.engine.module
    kept = {tensor.param for tensor in job.index.non_base}
    kept.update(map(model.get_parameter, adapter_names(model)))
    hidden = [param for param in kept if not param.requires_grad and param.is_floating_point()]
    for param in hidden:
        set_flag(param, True)
    try:
        yield
    finally:
        for param in hidden:
            set_flag(param, False)


def _only_infers(engine: compat.Engine) -> bool:
    return engine.optimizer is None or compat.is_inference_only(engine.optimizer)
