"""Below stage 3 the engine itself reduces and clips gradients. These hand that to our backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import compat
from ..backends.replicated.backend import WholeBackend
from ..training.job import job_of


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
    """Our step clips, as ZeRO's does."""
    if not _backend_of(engine):
        original(engine)


def _backend_of(engine: compat.Engine) -> WholeBackend | None:
    job = job_of(engine.optimizer)
    return job.backend if job and isinstance(job.backend, WholeBackend) else None
