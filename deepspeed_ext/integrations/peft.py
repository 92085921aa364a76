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
    """On its way out PEFT thaws the whole adapter, which would replace the selection at every reference pass."""
    with keeping_flags(model.parameters() if _is_ours(model) else ()), original(model):
        yield


def set_adapter(original: Callable, layer: nn.Module, adapter_names: Any, *args: Any, **kwargs: Any) -> None:
    with keeping_selection(layer, inference_mode=bool(args[0] if args else kwargs.get("inference_mode"))):
        original(layer, adapter_names, *args, **kwargs)


def enable_adapters(original: Callable, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
    with keeping_selection(layer):
        original(layer, *args, **kwargs)


def enable_module_to_save(original: Callable, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Older releases also call it on their way to setting any adapter. That is no request to train the present one."""
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe())}
    with keeping_selection(layer, may_start="_set_adapter" not in callers):
        original(layer, *args, **kwargs)


def inject_adapter(original: Callable, tuner: nn.Module, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Adding a further adapter thaws the active one. In older releases it also freezes all that is not an adapter."""
    params = dict(model.named_parameters())
    is_selected = job_of(compat.optimizer_of(model)) or remembered_flags(params)
    with keeping_flags(params.values() if is_selected and adapter_names(model) else ()):
        return original(tuner, model, *args, **kwargs)


def _is_ours(model: nn.Module) -> bool:
    return bool(job_of(compat.optimizer_of(model)) or find_request(model))
