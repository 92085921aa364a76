"""Teaches DeepSpeed's config parser our block."""

from __future__ import annotations

import re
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
    if stray := _stray_block(config):
        # DeepSpeed ignores unknown keys in most places, and would train everything.
        raise ConfigError(f"the {BLOCK_KEY} block belongs inside zero_optimization, under that name, not {stray}")
    if not isinstance(zero, dict) or BLOCK_KEY not in zero:
        return original(config)
    check_version()
    return ExtendedZeroConfig(**{**zero, BLOCK_KEY: parse_block(zero[BLOCK_KEY])})


def _stray_block(config: dict[str, Any]) -> str | None:
    places = {"at the top of the config": config} | {f"in {key}": value for key, value in config.items()}
    for place, section in places.items():
        for key in section if isinstance(section, dict) else ():
            is_ours = re.sub(r"[\W_]", "", str(key).lower()) in ("deepspeedext", "zerooptimizationdeepspeedext")
            if is_ours and (place, key) != ("in zero_optimization", BLOCK_KEY):
                return place if key == BLOCK_KEY else f"as {key!r} {place}"
    return None


def log_config(original: Callable, config: compat.Config) -> None:
    """Rank 0 alone logs the config as JSON, and would fail on a slice or a tensor in a selection."""
    settings = compat.config_dict(config)
    if block_of(config):
        zero = settings["zero_optimization"]
        settings = {**settings, "zero_optimization": {**zero, BLOCK_KEY: reprlib.repr(zero[BLOCK_KEY])}}
    with compat.with_config_dict(config, settings):
        original(config)
