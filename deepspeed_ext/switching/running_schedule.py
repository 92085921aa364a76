"""A schedule inside an engine: what it selects at a step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..distributed.comparing import ToCompare, digest
from ..model.restrictions import RecordedSelection
from ..schedules import Phase, Schedule, ScheduleSource, ScheduleState, bind
from ..selection import RowsByName, TensorInfo, subtract
from ..state.optimizer_traits import is_elementwise
from .baseline import carried_over
from .plan import Planner


@dataclass
class RunningSchedule:
    """Owns a schedule's binding to the model, which it renews when the model changes."""

    source: ScheduleSource
    baseline: RowsByName
    """What was trainable before the schedule applied."""
    planner: Planner
    state: ScheduleState = field(default_factory=ScheduleState)
    may_train: set[str] = field(default_factory=set)
    """The tensors that the schedule may ever select."""
    _bound: Schedule | None = None
    _was_loaded: bool = False
    _latest: tuple[int, Phase] | None = None

    @property
    def schedule(self) -> Schedule:
        """It is bound on first use, inside an agreement, so that an error is raised on every rank."""
        if self._bound is None:
            model, catalog = self.planner.model, self.planner.catalog
            recorded = RecordedSelection(model, catalog, self.planner.params)
            restrictions, can_train_rows = recorded.restrictions, is_elementwise(self.planner.optimizer)
            if self._was_loaded and not can_train_rows:
                # A resized table has trained whole, so only its flag tells. If all flags are set, none tells anything.
                flagged = recorded.read(check_sizes=False)
                restrictions = flagged if subtract(self.baseline, flagged) else {}
            schedule = bind(self.source, model, catalog, self.baseline, self.state, restrictions, can_train_rows)
            for part in schedule.parts():
                self.planner.check(part.selected)
            self._bound, self.may_train = schedule, schedule.may_train()
        return self._bound

    @property
    def latest(self) -> Phase | None:
        """The phase that was last asked for."""
        return None if self._latest is None else self._latest[1]

    def never_trains(self) -> RowsByName:
        """What required a gradient, and no part of the schedule will ever select. A function may select anything."""
        return subtract(self.baseline, self.schedule.reach())

    def rebind(self, before: Mapping[str, TensorInfo], renamed: Mapping[str, str]) -> None:
        self.baseline = carried_over(self.baseline, before, renamed, self.planner.catalog)
        self._bound = self._latest = None

    def go_on_from(self, state: ScheduleState) -> None:
        self.state, self._bound, self._latest = state, None, None
        self._was_loaded = True

    def at(self, step: int) -> Phase:
        if self._latest is None or self._latest[0] != step:
            self._latest = (step, self.schedule.at(step))
        return self._latest[1]

    def to_compare(self) -> ToCompare:
        """The whole schedule, so that ranks whose schedules first differ at step 5,000 find out now."""
        settings = "" if callable(self.source) else self.source.model_dump_json(exclude={"blocks", "always", "stages"})
        starts = [stage.step for stage in getattr(self.source, "stages", ())]
        blocks = digest((starts, [part.selected for part in self.schedule.parts()]))
        return {"the schedule": f"{settings} over blocks #{blocks}"}
