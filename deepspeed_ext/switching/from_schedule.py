"""The selection source that asks a schedule."""

from __future__ import annotations

from collections.abc import Collection
from typing import cast

from ..config.block import ExtConfig
from ..distributed.comparing import ToCompare, digest
from ..errors import SwitchError
from ..model.index import ModelIndex
from ..model.pending_requests import leave_schedule
from ..runtime.window import GradientWindow
from ..schedules import Experts, Norms, PartOf, Phase, Schedule, ScheduleSpec, ScheduleState, bind
from ..schedules.config import ExpertsConfig
from ..selection import Selected, TensorInfo, by_name, subtract
from ..state.update_rule import UpdateRule
from .plan import check_trainable
from .sources import Proposal, SelectionSource


class FromSchedule(SelectionSource):
    """Owns a schedule's binding to the model, which it renews when the model changes."""

    is_schedule = True

    def __init__(
        self,
        index: ModelIndex,
        config: ExtConfig,
        rule: UpdateRule,
        spec: ScheduleSpec,
        baseline: Selected,
        state: ScheduleState,
    ) -> None:
        """``baseline`` is what was trainable before the schedule applied."""
        super().__init__(index, config)
        self._rule, self._spec, self._baseline, self._state = rule, spec, baseline, state
        self._bound: Schedule | None = None
        self._latest: tuple[int, Phase] | None = None
        self._restarted = False

    @property
    def schedule(self) -> Schedule:
        """The schedule is bound on first use, inside a vote, so that an error is raised on every rank."""
        if self._bound is None:
            index, can_split = self._index, self._rule.can_split
            restrictions = index.flags.restrictions
            if self._restarted and not can_split:
                # In format 2 a resized table trained whole, so only its flag tells. If all are set, none does.
                flagged = index.flags.read(check_sizes=False)
                restrictions = flagged if subtract(self._baseline, flagged) else {}
            bound = bind(self._spec, index.model, index.catalog, self._baseline, self._state, restrictions, can_split)
            for part in bound.parts():
                check_trainable(self._rule, part.selected)
            self._bound, self._may_train = bound, bound.may_train()
        return self._bound

    def wanted(self, step: int) -> Selected:
        return self.phase(step, {}).selected

    def propose(self, active: Selected, window: GradientWindow, step: int, before_update: bool) -> Proposal:
        # A window goes on with its set, as after a load inside one.
        if (wanted := self.wanted(step)) != active and window.is_open and not window.forward_seen:
            raise SwitchError(
                f"the schedule switches at step {step}, but gradients came before any forward of the root module. "
                "If you call submodules and not the model, call refresh_trainable() before each step's first call"
            )
        return Proposal(active if window.is_open else wanted, self)

    def take_over(self, target: Selected) -> SelectionSource:
        self._index.record_selection(target)
        self._index.mark_non_base(self._may_train)
        return self

    def to_compare(self) -> ToCompare:
        """The whole schedule, so that ranks whose schedules first differ at step 5,000 find out now."""
        settings = "" if callable(self._spec) else self._spec.model_dump_json(exclude={"blocks", "always", "stages"})
        starts = [stage.step for stage in getattr(self._spec, "stages", ())]
        blocks = digest((starts, [by_name(part.selected) for part in self.schedule.parts()]))
        return {"the schedule": f"{settings} over blocks #{blocks}"}

    def phase(self, step: int, active: Selected) -> Phase:
        if self._latest is None or self._latest[0] != step:
            self._latest = (step, self.schedule.at(step))
        return self._latest[1]

    def follow_model(self, added: Collection[TensorInfo]) -> None:
        self._baseline = self._carried_over(self._baseline, added)
        self.restart()

    def follow_load(self, baseline: Selected, trainable: Selected) -> None:
        """A running schedule keeps its own baseline."""

    def observe(self, step: int, norms: Norms) -> None:
        self.schedule.observe(step, norms)

    def watched(self, step: int) -> list[PartOf]:
        return self.schedule.watched(step)

    @property
    def experts(self) -> Experts | None:
        return cast(Experts, self.schedule) if isinstance(self._spec, ExpertsConfig) else None

    def enforce(self, active: Selected) -> None:
        self._index.flags.write(active)

    def restart(self) -> None:
        self._bound, self._latest, self._restarted = None, None, True

    def hand_back(self, active: Selected) -> None:
        # A second initialize must not take the last block for all that may train, but flags set for it do count.
        if self._index.flags.read(check_sizes=False) in (active, self._latest and self._latest[1].selected):
            self._index.flags.write(self._baseline)
        if self._config.schedule is None:  # no config will bring it back, and everything would train
            leave_schedule(self._index.model, self._spec)
