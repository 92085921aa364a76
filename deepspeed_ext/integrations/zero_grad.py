"""Makes ``zero_grad()`` also discard the gradients that ZeRO keeps outside ``param.grad``. See Note [zero_grad]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from ..runtime.backend import ZeroGradOf
from ..training.job import job_of
from ..training.live_engines import live_jobs


def of_module(original: Callable, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """The module may be an engine, its model, a wrapper around the model, or a part of it."""
    for job in live_jobs():
        if job.window.is_open or job.window.is_torn:
            trainable = {tensor.param for tensor in job.state.active}
            if params := trainable.intersection(module.parameters()):
                job.window.zero_grad(ZeroGradOf.MODEL, None if params == trainable else params)
    original(module, *args, **kwargs)


def end_micro_batch(original: Callable, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Accelerate calls ``engine.step()`` only at a window's end, so ``optimizer.step()`` ends a micro-batch."""
    if job := job_of(wrapper.optimizer):
        job.window.end_micro_batch()
    return original(wrapper, *args, **kwargs)
