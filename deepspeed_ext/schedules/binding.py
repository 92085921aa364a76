"""Turns the ``schedule`` key, or a function, into the schedule for one model."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from ..selection import Catalog, RowsByName, Selection
from .config import BAdamConfig, ImportanceConfig, LisaConfig, StagesConfig
from .importance import Importance, ScheduleState
from .rotation import BAdam, Lisa, Subject
from .schedule import Function, Schedule, Stages

ScheduleSource = BAdamConfig | LisaConfig | ImportanceConfig | StagesConfig | Callable[[int], Selection]


def bind(
    source: ScheduleSource,
    model: nn.Module,
    catalog: Catalog,
    baseline: RowsByName,
    state: ScheduleState | None = None,
    restrictions: RowsByName | None = None,
    can_train_rows: bool = True,
) -> Schedule:
    """Checks the whole schedule against the model. ``auto`` covers only ``baseline``, which is what trained before.

    An ``importance`` schedule goes on from ``state``, and updates it. ``restrictions`` are the rows that are singled
    out on the model now, as a load leaves them. Without ``can_train_rows``, the defaults take whole tensors.
    """
    subject = Subject(model, catalog, baseline, restrictions or {}, can_train_rows)
    if isinstance(source, StagesConfig):
        return Stages(source, catalog)
    if isinstance(source, BAdamConfig):
        return BAdam(source, subject)
    if isinstance(source, LisaConfig):
        return Lisa(source, subject)
    if isinstance(source, ImportanceConfig):
        return Importance(source, subject, state or ScheduleState())
    return Function(source, catalog)
