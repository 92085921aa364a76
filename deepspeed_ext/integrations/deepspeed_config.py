"""Gets our block through DeepSpeed's launcher and its config parser."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Callable
from typing import Any

from .. import compat
from ..config.block import BLOCK_KEY, ExtConfig, parse_block
from ..config.given import BLOCK_VARIABLE, given_block, is_given, refuse_other_block
from ..config.refusals import check_version
from ..errors import ConfigError
from .table import wrap_imported


class ExtendedZeroConfig(compat.zero_config_class()):  # type: ignore[misc]
    deepspeed_ext: ExtConfig


def block_of(config: compat.Config) -> ExtConfig | None:
    return getattr(config.zero_config, BLOCK_KEY, None) or vars(config).get(BLOCK_KEY)


def add_given_block(config: compat.Config) -> None:
    """Give the config of a training engine the block from ``DEEPSPEED_EXT_BLOCK``, if there is one."""
    if (given := given_block()) is None:
        return
    if (own := block_of(config)) is None:
        vars(config)[BLOCK_KEY] = given
    else:
        refuse_other_block(own, given)


def parse_zero_config(original: Callable, config: dict[str, Any]) -> Any:
    zero: Any = config.get("zero_optimization")
    if stray := _stray_block(config):
        # DeepSpeed ignores unknown keys in most places, and would train everything.
        raise ConfigError(f"the {BLOCK_KEY} block belongs inside zero_optimization, under that name, not {stray}")
    has_block = isinstance(zero, dict) and BLOCK_KEY in zero
    if has_block or is_given():
        check_version()
        wrap_imported()
    if not has_block:
        return original(config)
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
    """Logs the block as text. Rank 0 alone logs the config as JSON, and would fail on a slice or a tensor."""
    settings = compat.config_dict(config)
    if hasattr(config.zero_config, BLOCK_KEY):
        zero = settings["zero_optimization"]
        settings = {**settings, "zero_optimization": {**zero, BLOCK_KEY: reprlib.repr(zero[BLOCK_KEY])}}
    with compat.with_config_dict(config, settings):
        original(config)


def forward_variables(original: Callable, hostfile: Any) -> Any:
    """Adds our variables to the few that the ``deepspeed`` launcher passes through ssh to the ranks of every node.

    Otherwise the ranks would train without the block, and none would know that it is missing.
    """
    nodes = original(hostfile)
    if nodes and os.environ.get(BLOCK_VARIABLE, "").lstrip().startswith("{"):
        raise ConfigError(f"the deepspeed launcher cannot pass JSON to other nodes; set {BLOCK_VARIABLE} to a file")
    compat.forward_to_other_nodes("DEEPSPEED_EXT_")
    return nodes
