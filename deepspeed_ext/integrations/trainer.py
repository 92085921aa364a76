"""Lets transformers' Trainer train after it has built an engine for ``evaluate()``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import compat
from ..config.given import asks_for_block

_SET_ASIDE = "_deepspeed_ext_optimizer_config"


def prepare_engine(original: Callable, trainer: Any, num_training_steps: int, inference: bool = False) -> Any:
    """For evaluation Trainer deletes the config's optimizer. It then destroys that engine, and would train on it."""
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
