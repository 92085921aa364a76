"""Calls to ``set_trainable`` and ``set_schedule`` that wait on the model for ``initialize``."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import nn

from ..errors import ConfigError
from ..schedules import ScheduleSpec
from .param_groups import GroupOf
from .plain_optimizers import refuse_marked, refuse_recorded

_REQUEST = "_deepspeed_ext_request"
_SCHEDULED = "_deepspeed_ext_scheduled"
_WATCH = "_deepspeed_ext_schedule_watch"


@dataclass(frozen=True)
class Request:
    """What the engine needs to know of such a call. The selection itself is in the flags and row restrictions."""

    selected: bool = False
    group_of: GroupOf | None = None
    schedule: ScheduleSpec | None = None


def leave_selection(model: nn.Module, group_of: GroupOf | None) -> None:
    """Records a call of ``set_trainable``, which overrides earlier calls on submodules."""
    clear_requests(model)
    vars(model)[_REQUEST] = Request(selected=True, group_of=group_of)


def leave_schedule(model: nn.Module, schedule: ScheduleSpec | None) -> None:
    for module in model.modules():
        vars(module).pop(_WATCH, None)
        request = vars(module).pop(_REQUEST, Request())
        if (request := replace(request, schedule=schedule if module is model else None)) != Request():
            vars(module)[_REQUEST] = request
    # The engine may be given what is inside a wrapper, and must then notice that it has missed the schedule.
    for param in model.parameters():
        vars(param).pop(_SCHEDULED, None)
        if schedule is not None:
            vars(param)[_SCHEDULED] = True
    if schedule is not None:
        refuse_marked(_SCHEDULED, _describe)
        refuse_recorded(model, _WATCH, _scheduled)


def _describe(_: nn.Parameter) -> str:
    return "the model has a schedule"


def _scheduled(model: nn.Module, ids: set[int]) -> str | None:
    return next((_describe(param) for param in model.parameters() if id(param) in ids), None)


def find_request(model: nn.Module) -> Request | None:
    """The requests on the model and on its parts, as one. For a parameter's group, the innermost answer counts."""
    found = _requests(model)
    if not found:
        return None
    choosers = [(set(module.parameters()), r.group_of) for module, r in reversed(found.items()) if r.group_of]

    def group_of(name: str, param: nn.Parameter) -> int | None:
        answers = (choose(name, param) for params, choose in choosers if param in params)
        return next((answer for answer in answers if answer is not None), None)

    schedules = [request.schedule for request in found.values() if request.schedule is not None]
    # A call on a wrapper clears those inside it, so the innermost schedule is the latest.
    return Request(any(request.selected for request in found.values()), group_of, schedules[-1] if schedules else None)


def covered_by_selections(model: nn.Module) -> set[nn.Parameter]:
    """The parameters whose flags ``set_trainable`` has set."""
    return {param for module, request in _requests(model).items() if request.selected for param in module.parameters()}


def check_schedule_scope(target: nn.Module, model: nn.Module) -> None:
    if not set(target.parameters()).issuperset(model.parameters()):
        raise ConfigError(
            f"a schedule is for the whole model, and set_schedule was given its {type(target).__name__}. Give it the "
            "model, and name the blocks or freeze the rest"
        )


def check_waiting_schedules(model: nn.Module) -> None:
    holders = [module for module, request in _requests(model).items() if request.schedule is not None]
    for module in holders:
        check_schedule_scope(module, model)
    if not holders and any(_SCHEDULED in vars(param) for param in model.parameters()):
        raise ConfigError(
            "set_schedule was called on a module around this model, such as a wrapper, which the engine was not given. "
            "Call it on the model that goes to initialize, with None if there is to be no schedule"
        )


def clear_requests(model: nn.Module) -> None:
    leave_schedule(model, None)
    for module in model.modules():
        vars(module).pop(_REQUEST, None)


def _requests(model: nn.Module) -> dict[nn.Module, Request]:
    return {module: vars(module)[_REQUEST] for module in model.modules() if _REQUEST in vars(module)}
