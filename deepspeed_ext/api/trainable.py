"""The public functions that change what trains."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..config.block import OnFreeze, check_on_freeze, parse_schedule
from ..errors import SwitchError
from ..model.index import ModelIndex
from ..model.param_groups import GroupOf
from ..model.pending_requests import check_schedule_scope, find_request, leave_schedule, leave_selection
from ..model.restrictions import RecordedSelection
from ..schedules import ScheduleSpec, bind
from ..selection import Catalog, Selected, Selection, TensorInfo, resolve, subtract
from ..switching.plan import Change, Plan
from ..training import calls
from ..training.adapter_flags import note_selection
from .engine_lookup import look_up


def set_trainable(
    target: Any, selection: Selection, on_freeze: OnFreeze | None = None, group_of: GroupOf | None = None
) -> Change:
    """Make exactly ``selection`` trainable, and return what changed.

    ``target`` is an engine, its optimizer or the model, before or after ``deepspeed.initialize``. Given a submodule,
    names are relative to it and the rest of the model stays as it is. See ``refresh_trainable`` for the other
    arguments.

    After ``initialize``, call it on every rank, between optimizer steps. If it raises, it does so on every rank and
    the trainable set is as it was. If memory ran out after state had been dropped, the error names that state.
    """
    found = look_up(target)
    module, job = found.module, found.job()
    if job is not None:
        change = calls.select(job, lambda: _choose(module, job.index, selection), on_freeze, group_of)
        note_selection(job.index.modules if module is job.index.model else module.modules())
        return change
    if on_freeze is not None:
        check_on_freeze(on_freeze)
    if (request := find_request(module)) and request.schedule is not None:
        raise calls.schedule_in_the_way()
    recorded = RecordedSelection(module)
    selected = resolve(selection, recorded.catalog)
    before = recorded.read(check_sizes=False)
    recorded.write(selected)
    note_selection(module.modules())
    leave_selection(module, group_of)
    return Plan(selected, leaving=subtract(before, selected), joining=subtract(selected, before)).change()


def set_schedule(target: Any, schedule: Mapping[str, Any] | Callable[[int], Selection] | None) -> Change:
    """Let a schedule decide what trains from now on, and return what changed.

    ``schedule`` is what the config's key of that name takes, or a pure function from the count of optimizer steps to a
    selection. ``None`` ends the schedule and leaves its present selection trainable. Before ``deepspeed.initialize``
    the schedule is only checked, and waits for the engine; afterwards, call it on every rank, between optimizer steps.
    """
    found = look_up(target)
    module, job = found.module, found.job()
    if job is not None:

        def parse() -> ScheduleSpec | None:
            check_schedule_scope(module, job.index.model)
            return parse_schedule(schedule)

        return calls.set_schedule(job, parse)
    spec = parse_schedule(schedule)
    if spec is not None:
        recorded = RecordedSelection(module)
        bind(spec, module, recorded.catalog, recorded.read(), restrictions=recorded.restrictions).at(0)
    leave_schedule(module, spec)
    return Change()


def reset_optimizer_state(target: Any, selection: Selection) -> None:
    """Give ``selection`` fresh moments and a fresh step count, as ReLoRA needs. The master weights stay.

    Call it on every rank, between optimizer steps. Kept and parked state is reset too; what has none is passed over.
    """
    found = look_up(target)
    module, job = found.module, found.job()
    if job is None:
        resolve(selection, Catalog.of(module))  # there is no state yet, but a wrong pattern is still wrong
    else:
        calls.reset(job, lambda: _choose(module, job.index, selection))


def _choose(module: nn.Module, index: ModelIndex, selection: Selection) -> tuple[Selected, set[TensorInfo] | None]:
    """Names are relative to ``module``, and the choice covers only its tensors."""
    if module is index.model:
        return resolve(selection, index.catalog), None
    selected, known = resolve(selection, Catalog.of(module)), index.catalog.of_param
    if outside := [tensor.name for tensor in selected if tensor.param not in known]:
        raise SwitchError(f"{outside[0]} is not a parameter of the engine's model")
    scope = {known[param] for param in module.parameters() if param in known}
    return {known[tensor.param]: part for tensor, part in selected.items()}, scope
