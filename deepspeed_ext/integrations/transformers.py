"""Our changes to transformers, apart from those to its saves and its DeepSpeed config."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from .. import compat
from ..config.given import asks_for_block
from ..errors import UnsupportedError
from ..schedules.added_rows import recording_added_rows
from ..training.job import job_of
from ..training.live_engines import engine_that_trains

_SET_ASIDE = "_deepspeed_ext_optimizer_config"


def prepare_engine(original: Callable, trainer: Any, num_training_steps: int, inference: bool = False) -> Any:
    """Lets ``train()`` follow ``evaluate()``.

    To evaluate, Trainer deletes the config's optimizer. It then destroys the evaluation engine, and would train on it.
    """
    config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config.config
    if not asks_for_block(config):
        return original(trainer, num_training_steps, inference)
    if inference and "optimizer" in config:
        vars(trainer)[_SET_ASIDE] = config["optimizer"]
    if not inference and _SET_ASIDE in vars(trainer):
        config.setdefault("optimizer", vars(trainer).pop(_SET_ASIDE))
    if not inference and compat.is_engine(trainer.model_wrapped):
        trainer.model_wrapped = trainer.model
    return original(trainer, num_training_steps, inference)


def resize_embeddings(original: Callable, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Records which rows are new. In an engine with our block it resizes the shards and the optimizer state too."""
    engine = engine_that_trains(model)
    if engine is None or job_of(engine.optimizer) is None:
        with recording_added_rows(model):
            return original(model, *args, **kwargs)
    if inspect.unwrap(type(model).resize_token_embeddings) is not inspect.unwrap(original):  # type: ignore[attr-defined]
        raise UnsupportedError(
            f"{type(model).__name__} has a resize_token_embeddings of its own, which a running engine cannot follow; "
            "call deepspeed_ext.hf.resize_token_embeddings(model, ...) instead"
        )
    from .. import hf  # imported late, since this folder must import without transformers

    return hf.resize_token_embeddings(model, *args, **kwargs)
