"""The one change to a library other than DeepSpeed."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

from ..config import BLOCK_PATH
from .patching import wrap


def install() -> None:
    if importlib.util.find_spec("accelerate"):
        from accelerate.utils import DeepSpeedPlugin

        wrap(DeepSpeedPlugin, "fill_match", _fill_match)


def _fill_match(stock: Callable, plugin: Any, ds_key_long: str, *args: Any, **kwargs: Any) -> None:
    """Accelerate takes every "auto" in a config for one that it has to fill, and raises on a schedule's."""
    if not ds_key_long.startswith(f"{BLOCK_PATH}."):
        stock(plugin, ds_key_long, *args, **kwargs)
