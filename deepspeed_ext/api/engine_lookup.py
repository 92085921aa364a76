"""Finding the model and the optimizer behind whatever a user passes as ``target``."""

from __future__ import annotations

from typing import Any, NamedTuple

from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from torch import nn

from ..config import BLOCK_PATH
from ..errors import ConfigError, DeepSpeedExtError
from ..switching.switcher import Switcher
from ..zero3.optimizer import DynamicStage3Optimizer


class Target(NamedTuple):
    module: nn.Module
    """Patterns are relative to it. It may be a part of the engine's model."""
    switcher: Switcher | None
    """None before ``initialize``, and in an engine with no optimizer."""


def find_target(target: Any) -> Target:
    if isinstance(target, DynamicStage3Optimizer):
        return Target(target.module, target._switcher)
    if isinstance(target, DeepSpeedEngine):
        trains = target.optimizer is not None and not isinstance(target.optimizer, DeepSpeedZeRoOffload)
        if trains and not isinstance(target.optimizer, DynamicStage3Optimizer):
            raise _not_ours()
        return find_target(target.optimizer if trains else target.module)
    if isinstance(target, DeepSpeedOptimizer):
        raise _not_ours()
    if isinstance(target, nn.Module):
        # Not just the first parameter, which may be one that the engine has yet to take in.
        zero = next(filter(None, (getattr(param, "_z3_optimizer", None) for param in target.parameters())), None)
        if zero is not None and not isinstance(zero, DynamicStage3Optimizer):
            raise _not_ours()
        return Target(target, None if zero is None else zero._switcher)
    for wrapped in ("engine", "optimizer"):  # Accelerate's wrappers
        if hasattr(target, wrapped):
            return find_target(getattr(target, wrapped))
    raise DeepSpeedExtError(f"expected an engine, its optimizer or a model, and got {type(target).__name__}")


def _not_ours() -> ConfigError:
    return ConfigError(f"this engine's trainable set is fixed, because its config has no {BLOCK_PATH} block")
