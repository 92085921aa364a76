"""Our changes to the training calls of a running ``DeepSpeedEngine``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import compat
from ..backends.replicated.backend import WholeBackend
from ..runtime.passes import engine_backward
from ..training.backward_pass import run_backward
from ..training.job import job_of


def backward(
    original: Callable, engine: compat.Engine, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True
) -> Any:
    def run(checked: Any) -> Any:
        return compat.engine_backward(original, engine, checked, retain_graph, scale_wrt_gas)

    with engine_backward(engine):
        if job := job_of(engine.optimizer):
            return run_backward(job, loss, run, bool(scale_wrt_gas))
        return original(engine, loss, retain_graph, scale_wrt_gas)


def step(original: Callable, engine: compat.Engine, *args: Any, **kwargs: Any) -> Any:
    """Lets the script repeat a step that we refused. A step that fails after the update marks the job as damaged."""
    job = job_of(engine.optimizer)
    if job is None:
        return original(engine, *args, **kwargs)
    updates = job.optimizer_step.count
    try:
        result = original(engine, *args, **kwargs)
        if job.optimizer_step.count != updates:
            job.reporter.send_step_events()
        job.window.end_micro_batch()
        return result
    except BaseException as error:
        if job.optimizer_step.count != updates:  # a scheduler has raised, say, and a second call would step again
            job.condition.mark_damaged(f"engine.step() failed after the update with {error!r}")
        compat.abandon_step(engine)
        raise


def destroy(original: Callable, engine: compat.Engine) -> None:
    """``destroy`` also runs when an engine is collected, by when another engine may have taken over the model."""
    if job_of(vars(engine).get("optimizer")) is None:
        original(engine)
    elif not compat.is_destroyed(engine):
        original(engine)
        compat.remove_engine_hooks(engine)
    compat.mark_destroyed(engine)


def allreduce_gradients(original: Callable, engine: compat.Engine, *args: Any, **kwargs: Any) -> None:
    if backend := _backend_of(engine):
        backend.backward.reduce_if_due()
    else:
        original(engine, *args, **kwargs)


def flush_coalesced(original: Callable, engine: compat.Engine, optimizer: Any) -> None:
    if _backend_of(engine):
        optimizer.reduce_gradients()
    else:
        original(engine, optimizer)


def clip_gradients(original: Callable, engine: compat.Engine) -> None:
    """Skips the engine's own clipping below stage 3, since our step clips."""
    if not _backend_of(engine):
        original(engine)


def _backend_of(engine: compat.Engine) -> WholeBackend | None:
    job = job_of(engine.optimizer)
    return job.backend if job and isinstance(job.backend, WholeBackend) else None
