"""What a load or a resize hands to ``Switcher.replace_state``."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ..selection import RowsByName
from ..state.trainable_state import NewCohort


@dataclass(frozen=True, kw_only=True)
class SavedSelection:
    """What a checkpoint records of the selection, beside the trainable set."""

    flagged: Collection[str]
    """The tensors that require a gradient. They differ from the set while a freeze is waiting for the next forward."""
    restrictions: RowsByName
    groups: Mapping[str, int]
    first_groups: int
    """How many param groups the engine began with. Membership of the others ends, unless ``groups`` has it."""
    schedule_baseline: RowsByName = field(default_factory=dict)
    """If a schedule chose the set, what was trainable before it applied."""


@dataclass(frozen=True, kw_only=True)
class NewState:
    """The fields take effect in this order."""

    discarded: Collection[str]
    """The tensors whose masters and moments are freed, kept and parked ones too."""
    change_model: Callable[[], None] | None = None
    """Changes parameters' shapes, or the modules, at a moment when the engine has no hook on a parameter."""
    cohorts: Sequence[NewCohort] = ()
    selection: SavedSelection | None = None
    trainable: RowsByName | None = None
    """By default, what trained before and was not discarded. Rows for which no cohort is given start fresh."""
