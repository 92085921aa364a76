"""Teaches DeepSpeed's config parser our block."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from typing import Any

from .. import compat
from ..config import BLOCK_KEY, ExtConfig, parse_block
from ..errors import ConfigError
from ..refusals import check_version


class ExtendedZeroConfig(compat.zero_config_class()):  # type: ignore[misc]
    deepspeed_ext: ExtConfig


def block_of(config: compat.Config) -> ExtConfig | None:
    return getattr(config.zero_config, BLOCK_KEY, None)


def parse_zero_config(original: Callable, config: dict[str, Any]) -> Any:
    zero = config.get("zero_optimization")
    if BLOCK_KEY in config:
        # DeepSpeed ignores unknown keys at the top, and would train everything.
        raise ConfigError(f"the {BLOCK_KEY} block belongs inside zero_optimization, not at the top of the config")
    if not isinstance(zero, dict) or BLOCK_KEY not in zero:
        return original(config)
    check_version()
    return ExtendedZeroConfig(**{**zero, BLOCK_KEY: parse_block(zero[BLOCK_KEY])})


def log_config(original: Callable, config: compat.Config) -> None:
    """Rank 0 alone logs the config as JSON, and would fail on a slice or a tensor in a selection."""
    settings = compat.config_dict(config)
    if block_of(config):
        zero = settings["zero_optimization"]
        settings = {**settings, "zero_optimization": {**zero, BLOCK_KEY: reprlib.repr(zero[BLOCK_KEY])}}
    with compat.with_config_dict(config, settings):
        original(config)
