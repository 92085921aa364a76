"""Turns the ``schedule`` key, or a function, into the schedule for one model."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from ..selection import Catalog, Selected, Selection
from .blocks import Subject
from .columns import Columns
from .config import BAdamConfig, BlocksConfig, ColumnsConfig, ExpertsConfig, ImportanceConfig, LisaConfig, StagesConfig
from .experts import Experts, RoutingState
from .importance import Importance, ScheduleState
from .rotation import BAdam, Lisa
from .schedule import Function, Schedule, Stages

ScheduleSpec = BlocksConfig | StagesConfig | Callable[[int], Selection]


def bind(
    spec: ScheduleSpec,
    model: nn.Module,
    catalog: Catalog,
    baseline: Selected,
    state: ScheduleState | None = None,
    restrictions: Selected | None = None,
    can_split: bool = True,
) -> Schedule:
    """Checks the whole schedule against the model. ``auto`` covers only ``baseline``, which is what trained before.

    ``importance`` and ``experts`` go on from ``state``, and update it. ``restrictions`` are the rows that are singled
    out on the model now, as a load leaves them. Without ``can_split``, ``importance`` cuts no tensor into blocks.
    """
    subject = Subject(model, catalog, baseline, restrictions or {}, can_split)
    if isinstance(spec, StagesConfig):
        return Stages(spec, catalog)
    if isinstance(spec, ColumnsConfig):
        return Columns(spec, subject)
    if isinstance(spec, ExpertsConfig):
        return Experts(spec, subject, state.routing if state else RoutingState())
    if isinstance(spec, BAdamConfig):
        return BAdam(spec, subject)
    if isinstance(spec, LisaConfig):
        return Lisa(spec, subject)
    if isinstance(spec, ImportanceConfig):
        return Importance(spec, subject, state or ScheduleState())
    return Function(spec, catalog)
