"""Follows transformers' own ``resize_token_embeddings``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from ..errors import UnsupportedError
from ..schedules.added_rows import recording_added_rows
from ..training.job import job_of
from ..training.live_engines import engine_that_trains


def resize_token_embeddings(original: Callable, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Records which rows are new. In an engine with our block it resizes the shards and the optimizer state too."""
    engine = engine_that_trains(model)
    if engine is None or job_of(engine.optimizer) is None:
        with recording_added_rows(model):
            return original(model, *args, **kwargs)
    if inspect.unwrap(type(model).resize_token_embeddings) is not inspect.unwrap(original):  # type: ignore[attr-defined]
        raise UnsupportedError(
            f"{type(model).__name__} has a resize_token_embeddings of its own, which a running engine cannot follow; "
            "call deepspeed_ext.hf.resize_token_embeddings(model, ...) instead"
        )
    from .. import hf  # not above, since this folder must import without transformers

    return hf.resize_token_embeddings(model, *args, **kwargs)
