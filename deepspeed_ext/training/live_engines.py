"""A model belongs to one training engine at a time."""

from __future__ import annotations

from typing import Any, NoReturn
from weakref import WeakSet

from torch import nn

from .. import compat
from ..errors import DeepSpeedExtError
from .job import TrainingJob, job_of

_ENGINE_CALLS = ("forward", "backward", "step", "save_checkpoint", "load_checkpoint")

_engines: WeakSet[compat.Engine] = WeakSet()


def register(engine: compat.Engine) -> None:
    _engines.add(engine)


def live_jobs() -> list[TrainingJob]:
    return [job for engine in _live() if (job := job_of(engine.optimizer))]


def engine_that_trains(module: nn.Module) -> compat.Engine | None:
    """The engine with an optimizer, at any stage and with or without our block, that has some of these parameters."""
    params = set(module.parameters())
    return next((engine for engine in _live() if not params.isdisjoint(engine.module.parameters())), None)


def rivals_of(model: nn.Module, plain_ones_too: bool) -> list[compat.Engine]:
    """The engines whose hooks would take a new engine's gradients and flip its flags."""
    candidates = (engine for engine in _live() if plain_ones_too or job_of(engine.optimizer))
    return [engine for engine in candidates if _are_rivals(engine.module, model)]


def retire(engine: compat.Engine) -> None:
    engine.destroy()
    compat.remove_engine_hooks(engine)
    vars(engine).update(dict.fromkeys(_ENGINE_CALLS, _refuse))
    compat.forget_backward_functions(engine.module)


def _live() -> list[compat.Engine]:
    return [engine for engine in _engines if not compat.is_destroyed(engine)]


def _are_rivals(one: nn.Module, other: nn.Module) -> bool:
    """Two models may share a frozen part, such as the trunk under a policy's and a critic's heads."""
    ones, others = set(one.parameters()), set(other.parameters())
    shared = ones & others
    return bool(shared) and (shared in (ones, others) or any(param.requires_grad for param in shared))


def _refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise DeepSpeedExtError(
        "this engine was retired when deepspeed.initialize was called again on its model. Use the newer engine"
    )
