"""Calls to ``set_trainable`` and ``set_schedule`` that wait on the model for ``initialize``."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from ..errors import ConfigError
from ..schedules import ScheduleSource
from .plan import GroupOf

_REQUEST = "_deepspeed_ext_request"


@dataclass(frozen=True)
class Request:
    """What the engine needs to know of such a call. The selection itself is in the flags and row restrictions."""

    selected: bool = False
    group_of: GroupOf | None = None
    schedule: ScheduleSource | None = None


def leave_request(model: nn.Module, request: Request) -> None:
    clear_requests(model)
    if request != Request():
        vars(model)[_REQUEST] = request


def find_request(model: nn.Module) -> Request | None:
    return next((vars(module)[_REQUEST] for module in model.modules() if _REQUEST in vars(module)), None)


def check_schedule_scope(target: nn.Module, model: nn.Module) -> None:
    if not set(target.parameters()).issuperset(model.parameters()):
        raise ConfigError(
            f"a schedule is for the whole model, and set_schedule was given its {type(target).__name__}. Give it the "
            "model, and name the blocks or freeze the rest"
        )


def check_waiting_schedules(model: nn.Module) -> None:
    for module in model.modules():
        if vars(module).get(_REQUEST, Request()).schedule is not None:
            check_schedule_scope(module, model)


def clear_requests(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_REQUEST, None)
