"""Our changes to Accelerate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..config.block import BLOCK_PATH
from ..config.given import BLOCK_VARIABLE, is_given
from ..errors import ConfigError


def fill_match(original: Callable, plugin: Any, ds_key_long: str, *args: Any, **kwargs: Any) -> None:
    """Skips our block. Accelerate tries to fill every "auto" in a config, and would raise on a schedule's."""
    if not ds_key_long.startswith(f"{BLOCK_PATH}."):
        original(plugin, ds_key_long, *args, **kwargs)


def lines_of_env_file(original: Callable, environment: dict[str, str]) -> Any:
    """Keeps the block out of .deepspeed_env, where it would outlive its job and override the next job's block."""
    return original({name: value for name, value in environment.items() if name != BLOCK_VARIABLE})


def prepare_optimizer(original: Callable, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if is_given() and accelerator.distributed_type != "DEEPSPEED":
        raise ConfigError(
            f"--block or {BLOCK_VARIABLE} gives a block, but Accelerate is about to train without DeepSpeed, so "
            "everything would train. Give the job a DeepSpeed config"
        )
    return original(accelerator, *args, **kwargs)
