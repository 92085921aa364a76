"""Our changes to PEFT. They touch only a model that is in an engine with our block, or is waiting for one."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .. import compat
from ..model.adapters import adapter_names
from ..model.pending_requests import find_request
from ..training.adapter_flags import keeping_flags, keeping_selection, remembered_flags
from ..training.job import job_of


@contextmanager
def disable_adapter(original: Callable, model: nn.Module) -> Iterator[None]:
    """Keeps the flags. At the block's end PEFT thaws the whole adapter, which would replace the selection."""
    with keeping_flags(model.parameters() if _is_ours(model) else ()), original(model):
        yield


def set_adapter(original: Callable, layer: nn.Module, adapter_names: Any, *args: Any, **kwargs: Any) -> None:
    with keeping_selection(layer, inference_mode=bool(args[0] if args else kwargs.get("inference_mode"))):
        original(layer, adapter_names, *args, **kwargs)


def enable_adapters(original: Callable, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
    with keeping_selection(layer):
        original(layer, *args, **kwargs)


def enable_module_to_save(original: Callable, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Older PEFT releases also call this method from ``_set_adapter``. Such a call must not start any training."""
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe())}
    with keeping_selection(layer, may_start="_set_adapter" not in callers):
        original(layer, *args, **kwargs)


def inject_adapter(original: Callable, tuner: nn.Module, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Keeps the flags. Adding an adapter thaws the active one, and in older PEFT releases freezes the base model."""
    params = dict(model.named_parameters())
    is_selected = job_of(compat.optimizer_of(model)) or remembered_flags(params)
    with keeping_flags(params.values() if is_selected and adapter_names(model) else ()):
        return original(tuner, model, *args, **kwargs)


def _is_ours(model: nn.Module) -> bool:
    return bool(job_of(compat.optimizer_of(model)) or find_request(model))
