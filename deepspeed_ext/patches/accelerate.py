"""Our changes to Accelerate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..config import BLOCK_PATH


def fill_match(original: Callable, plugin: Any, ds_key_long: str, *args: Any, **kwargs: Any) -> None:
    """Accelerate takes every "auto" in a config for one that it has to fill, and would raise on a schedule's."""
    if not ds_key_long.startswith(f"{BLOCK_PATH}."):
        original(plugin, ds_key_long, *args, **kwargs)
