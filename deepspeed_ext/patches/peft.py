"""Our changes to libraries other than DeepSpeed. Neither touches a model or a config that is not ours."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..config import BLOCK_PATH
from ..state.shard import set_flag
from ..switching.row_restrictions import find_request
from .table import wrap


def install() -> None:
    if importlib.util.find_spec("accelerate"):
        from accelerate.utils import DeepSpeedPlugin

        wrap(DeepSpeedPlugin, "fill_match", _fill_match)


def install_for_peft() -> None:
    """Call it on meeting a model. PEFT is slow to import, and if the model is one of its own, that has been done."""
    if (peft := sys.modules.get("peft")) is not None:
        wrap(peft.PeftModel, "disable_adapter", _disable_adapter)


@contextmanager
def _disable_adapter(stock: Callable, model: Any) -> Iterator[None]:
    """On its way out PEFT thaws the whole adapter, which would replace the selection at every reference pass."""
    in_our_engine = any(hasattr(getattr(p, "_z3_optimizer", None), "refresh_trainable") for p in model.parameters())
    flags = (
        [(param, param.requires_grad) for param in model.parameters()] if in_our_engine or find_request(model) else []
    )
    try:
        with stock(model):
            yield
    finally:
        for param, flag in flags:
            set_flag(param, flag)


def _fill_match(stock: Callable, plugin: Any, ds_key_long: str, *args: Any, **kwargs: Any) -> None:
    """Accelerate takes every "auto" in a config for one that it has to fill, and raises on a schedule's."""
    if not ds_key_long.startswith(f"{BLOCK_PATH}."):
        stock(plugin, ds_key_long, *args, **kwargs)
