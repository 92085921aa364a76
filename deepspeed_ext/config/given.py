"""The block that comes from outside the config: ``deepspeed-ext run --block``, which sets ``DEEPSPEED_EXT_BLOCK``."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ConfigError, SelectionError, name_some
from ..selection.axolotl import read_source
from ..selection.yaml_file import read_yaml
from .block import BLOCK_KEY, SELECTION_KEYS, CheckpointConfig, ExtConfig, parse_block
from .files import read_config

BLOCK_VARIABLE = "DEEPSPEED_EXT_BLOCK"

# A file may also hold the block where DeepSpeed's config, or Accelerate's, would have it.
_SECTIONS = ("deepspeed_config", "zero_optimization", BLOCK_KEY)


def is_given() -> bool:
    return bool(os.environ.get(BLOCK_VARIABLE))


def given_block() -> ExtConfig | None:
    """The variable holds a file's path, or the block as JSON. A process reads the file once."""
    return _parse(os.environ[BLOCK_VARIABLE])[1] if is_given() else None


def read_block(path: Path) -> dict[str, Any]:
    """Returns the block in a JSON or YAML file, once all is checked that can be without a model."""
    content = read_config(path) if path.suffix.lower() == ".json" else read_yaml(path)
    for key in _SECTIONS:
        if isinstance(content, dict) and key in content:
            if beside := sorted(_our_keys(content) - {key}):
                raise ConfigError(f"{path} has {beside[0]} beside {key}, where it would be ignored; move it inside")
            content = content[key]
            if key != BLOCK_KEY and not (isinstance(content, dict) and content.keys() & set(_SECTIONS)):
                raise ConfigError(f"{path} has {key}, but no {BLOCK_KEY} block inside it")
    try:
        block = parse_block(content)
        if block.unfrozen_parameters is not None:
            read_source(block.unfrozen_parameters)
        # YAML reads a key whose items are commented out as null.
        if not block.selection_keys and (empty := [key for key in SELECTION_KEYS if key in content]):
            raise ConfigError(f"{empty[0]} has no value, so everything would train; give it one, or remove it")
    except (ConfigError, SelectionError) as error:
        raise ConfigError(f"{path}: {error}") from None
    return content


def _our_keys(section: dict[str, Any]) -> set[str]:
    """DeepSpeed has a ``checkpoint`` of its own, and other tools may too. The keys inside it tell whose it is."""
    checkpoint = section.get("checkpoint")
    is_ours = isinstance(checkpoint, dict) and not checkpoint.keys().isdisjoint(CheckpointConfig.model_fields)
    return section.keys() & {*ExtConfig.model_fields, BLOCK_KEY} - (set() if is_ours else {"checkpoint"})


def differing_keys(one: ExtConfig, other: ExtConfig) -> list[str]:
    """Defaults count as given. A selection may hold tensors, which cannot be compared as they are."""
    return [key for key in ExtConfig.model_fields if repr(getattr(one, key)) != repr(getattr(other, key))]


def refuse_other_block(own: ExtConfig, given: ExtConfig) -> None:
    if keys := differing_keys(own, given):
        raise ConfigError(
            f"the config has a {BLOCK_KEY} block, and --block or {BLOCK_VARIABLE} gives one with a different "
            f"{name_some(keys)}; keep one of the two"
        )


def given_content() -> dict[str, Any] | None:
    """As ``given_block``, as the user has written it."""
    return _parse(os.environ[BLOCK_VARIABLE])[0] if is_given() else None


@functools.cache
def _parse(value: str) -> tuple[dict[str, Any], ExtConfig]:
    try:
        content = json.loads(value) if value.lstrip().startswith("{") else read_block(Path(value))
        return content, parse_block(content)
    except (ConfigError, json.JSONDecodeError) as error:
        raise ConfigError(f"{BLOCK_VARIABLE}: {error}") from None


def asks_for_block(config: Mapping[str, Any] | None) -> bool:
    """Tells whether a training engine that is built from this DeepSpeed config will have our block."""
    return config is not None and (is_given() or BLOCK_KEY in (config.get("zero_optimization") or ()))
