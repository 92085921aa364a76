"""Answers which model, and which engine, are behind whatever a user passes as ``target``."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from .. import compat
from ..config.block import BLOCK_PATH
from ..errors import ConfigError, DeepSpeedExtError
from ..training.job import TrainingJob, job_of
from ..training.live_engines import engine_that_trains
from ..unsharded.model_access import ModelAccess


class Found(NamedTuple):
    module: nn.Module
    """Names are relative to it. It may be a part of the engine's model."""
    optimizer: object
    """The engine's. It is None before ``initialize``."""

    def job(self) -> TrainingJob | None:
        """None before ``initialize``, and in an engine with no optimizer. It raises for an engine without our block."""
        job = job_of(self.optimizer)
        if job is None and _trains(self.optimizer):
            raise _no_block()
        return job

    def access(self) -> ModelAccess:
        return ModelAccess(self.module, self.optimizer)


def look_up(target: Any) -> Found:
    """``target`` is an engine, its optimizer, a model or a part of one, or Accelerate's wrapper around one of them."""
    if compat.is_engine(target):
        own = target.optimizer
        return Found(target.module, own if _trains(own) else _optimizer_of(target.module) or own)
    if isinstance(target, nn.Module):
        return Found(target, _optimizer_of(target))
    if zero := compat.as_stage3_optimizer(target):
        return Found(zero.module, zero)
    if job := job_of(target):
        return Found(job.engine.module, target)
    if compat.is_optimizer_wrapper(target):  # below stage 3 it does not know its model
        raise _no_block()
    for wrapped in ("engine", "optimizer"):
        if hasattr(target, wrapped):
            return look_up(getattr(target, wrapped))
    raise DeepSpeedExtError(f"expected an engine, its optimizer or a model, and got {type(target).__name__}")


def _optimizer_of(module: nn.Module) -> object | None:
    # The parameters point to a ZeRO optimizer, even if it was built before the package was imported.
    found = compat.optimizer_of(module) or compat.optimizer_below_stage3(module)
    return found or getattr(engine_that_trains(module), "optimizer", None)


def _trains(optimizer: object) -> bool:
    return optimizer is not None and not compat.is_inference_only(optimizer)


def _no_block() -> ConfigError:
    return ConfigError(
        f"this engine's trainable set is fixed, because its config has no {BLOCK_PATH} block. If the engine is no "
        "longer used, destroy() it first"
    )
