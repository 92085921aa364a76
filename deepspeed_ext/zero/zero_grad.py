"""Brings the ``zero_grad()`` of a module, and of the script's own optimizer, to the gradients that an engine holds.

Those two clear only ``param.grad``, and ZeRO has taken most gradients out of it. See Note [zero_grad].
"""

from __future__ import annotations

import functools
from typing import Any
from weakref import ref

from torch import nn

from ..switching.backend import ZeroGradOf
from ..switching.job import TrainingJob
from ..switching.live_engines import live_jobs


def follow_zero_grad(job: TrainingJob) -> None:
    _wrap_modules()
    original, weak_job = job.state.optimizer.zero_grad, ref(job)

    def zero_grad(*args: Any, **kwargs: Any) -> None:
        # An optimizer may call it inside its own step, where it means the masters' gradients.
        if (live := weak_job()) and live.window.is_open and not live.condition.damage:
            live.window.zero_grad(ZeroGradOf.INNER_OPTIMIZER)
        original(*args, **kwargs)

    vars(job.state.optimizer)["zero_grad"] = zero_grad


@functools.cache
def _wrap_modules() -> None:
    """On the class, since a deep copy of the model would share a wrapper that was set on the instance."""
    original = nn.Module.zero_grad

    @functools.wraps(original)
    def zero_grad(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        for job in [job for job in live_jobs() if job.window.is_open]:
            trainable = {job.state.shards[name].param for name in job.state.active}
            if params := trainable.intersection(module.parameters()):
                job.window.zero_grad(ZeroGradOf.MODEL, None if params == trainable else params)
        original(module, *args, **kwargs)

    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign, assignment]
