"""Our changes to PEFT. They touch only a model that is in an engine with our block, or is waiting for one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from .. import compat
from ..switching.job import job_of
from ..switching.pending_requests import find_request
from ..switching.requires_grad import set_flag


@contextmanager
def disable_adapter(original: Callable, model: nn.Module) -> Iterator[None]:
    """On its way out PEFT thaws the whole adapter, which would replace the selection at every reference pass."""
    ours = job_of(compat.optimizer_of(model)) or find_request(model)
    flags = [(param, param.requires_grad) for param in model.parameters()] if ours else []
    try:
        with original(model):
            yield
    finally:
        for param, flag in flags:
            set_flag(param, flag)
