"""Our changes to PEFT. They touch only a model that is in an engine with our block, or is waiting for one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .. import compat
from ..checkpoint.adapters import adapter_names
from ..switching.adapter_flags import keeping_selection
from ..switching.job import job_of
from ..switching.pending_requests import find_request
from ..switching.requires_grad import set_flag


@contextmanager
def disable_adapter(original: Callable, model: nn.Module) -> Iterator[None]:
    """On its way out PEFT thaws the whole adapter, which would replace the selection at every reference pass."""
    flags = [(param, param.requires_grad) for param in model.parameters()] if _is_ours(model) else []
    try:
        with original(model):
            yield
    finally:
        for param, flag in flags:
            set_flag(param, flag)


def set_adapter(original: Callable, layer: nn.Module, adapter_names: Any, *args: Any, **kwargs: Any) -> None:
    with keeping_selection(layer, inference_mode=bool(args[0] if args else kwargs.get("inference_mode"))):
        original(layer, adapter_names, *args, **kwargs)


def enable_adapters(original: Callable, layer: nn.Module, *args: Any, **kwargs: Any) -> None:
    with keeping_selection(layer):
        original(layer, *args, **kwargs)


def inject_adapter(original: Callable, tuner: nn.Module, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Adding an adapter thaws the active one."""
    names = adapter_names(model) if job_of(compat.optimizer_of(model)) else ()
    frozen = [param for name, param in model.named_parameters() if name in names and not param.requires_grad]
    try:
        return original(tuner, model, *args, **kwargs)
    finally:
        for param in frozen:
            set_flag(param, False)


def _is_ours(model: nn.Module) -> bool:
    return bool(job_of(compat.optimizer_of(model)) or find_request(model))
