"""Defaults for DeepSpeed's own keys in a config that has our block, where DeepSpeed's would fail or lose the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import compat
from ..config.block import BLOCK_KEY
from ..errors import ConfigError

_BATCH_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu")
_GATHERS_BY_DEFAULT = "deepspeed_ext_gathers_by_default"


def assume_batch_size(original: Callable, config: Any) -> None:
    """Assumes a batch size of 1. DeepSpeed insists on one, which only counts samples if the script makes batches."""
    if _has_block_and_no_batch_size(compat.config_dict(config)):
        config.train_micro_batch_size_per_gpu = 1
    original(config)


def check_batch_size(engine: Any) -> None:
    if engine.training_data is not None and _has_block_and_no_batch_size(compat.config_dict(compat.config_of(engine))):
        raise ConfigError(
            "DeepSpeed makes the batches of training_data, so the config needs train_micro_batch_size_per_gpu"
        )


def leave_batches_to_trainer(original: Callable, holder: Any, *args: Any, **kwargs: Any) -> None:
    """Sets omitted keys to "auto", since Trainer and Accelerate apply their own settings only to such keys.

    Plain DeepSpeed refuses a config without a batch size, so no config that works there changes its meaning.
    """
    original(holder, *args, **kwargs)
    is_trainers, settings = hasattr(holder, "trainer_config_process"), holder.config
    # transformers' HfDeepSpeedConfig alone only tells from_pretrained to shard, and nothing would fill its "auto".
    will_be_filled = is_trainers or type(holder).__module__.startswith("accelerate.")
    if not (will_be_filled and _has_block_and_no_batch_size(settings)):
        return
    for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"):
        settings.setdefault(key, "auto")
    # Trainer adds the precision only after from_pretrained has made the shards, which would then stay in fp32.
    if is_trainers and settings.keys().isdisjoint(("bf16", "bfloat16", "fp16")):
        settings.update(bf16={"enabled": "auto"}, fp16={"enabled": "auto"})


def gather_on_model_save(config: compat.Config) -> None:
    """Turns gathering on by default. Otherwise ``save_model`` and ``save_16bit_model`` write no model at stage 3."""
    zero = config.zero_config
    if zero.stage == 3 and "gather_16bit_weights_on_model_save" not in zero.model_fields_set:
        zero.gather_16bit_weights_on_model_save = vars(config)[_GATHERS_BY_DEFAULT] = True


def save_trainer_checkpoint(original: Callable, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """A resume does not need the gathered model, so a checkpoint gets one only if the config or Trainer asks for it."""
    engine = trainer.model_wrapped
    config = compat.config_of(engine) if compat.is_engine(engine) else None
    wants_model = trainer.args.save_only_model or trainer.args.push_to_hub
    if config is None or wants_model or not vars(config).get(_GATHERS_BY_DEFAULT):
        return original(trainer, *args, **kwargs)
    config.zero_config.gather_16bit_weights_on_model_save = False
    try:
        return original(trainer, *args, **kwargs)
    finally:
        config.zero_config.gather_16bit_weights_on_model_save = True


def _has_block_and_no_batch_size(settings: Any) -> bool:
    zero = settings.get("zero_optimization") if isinstance(settings, dict) else None
    return isinstance(zero, dict) and BLOCK_KEY in zero and all(settings.get(key) is None for key in _BATCH_SIZES)
