"""The calls that change the trainable set. Every switch is plan, agree, apply."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..compat import Engine
from ..config.block import OnFreeze, check_on_freeze
from ..distributed.comparing import ToCompare
from ..errors import SwitchError, name_some
from ..model.changes import ModelChanges, ModelWatcher
from ..model.history import TrainingHistory
from ..model.param_groups import GroupChanges, GroupWatcher
from ..model.pending_requests import leave_schedule
from ..model.provenance import created_names, mark_created, mark_trained
from ..model.restrictions import RecordedSelection
from ..model.unlisted import Unlisted
from ..runtime.backend import Backend
from ..runtime.condition import Condition
from ..runtime.coordinator import Coordinator
from ..runtime.window import GradientWindow
from ..schedules import ScheduleSource, ScheduleState
from ..selection import Catalog, RowsByName, subtract
from ..state.cohort_store import Fate
from ..state.trainable_state import TrainableState
from . import monitor
from .advice import Advisor
from .baseline import LoadedBaseline
from .log import TrainingLog
from .new_state import NewState
from .plan import Change, GroupOf, Listed, Plan, check_row_support, rows_to_compare
from .running_schedule import RunningSchedule
from .sequence import SwitchSequence
from .startup import Startup


@dataclass(frozen=True)
class Choice:
    """An explicit selection. With a ``scope``, it says nothing of the tensors outside that."""

    selected: RowsByName
    scope: set[str] | None = None


@dataclass(frozen=True)
class Proposal:
    """One rank's plan, before the ranks have agreed on it."""

    plan: Plan
    wanted: Choice
    """What the caller, the flags or the schedule asked for. Inside a window the plan may fall short of it."""
    to_compare: ToCompare = field(default_factory=dict)
    """What the ranks must agree on beside the plan."""


class Switcher:
    """Owns the decision of what trains: the model's names, the param groups, the flags and the schedule.

    It plans and agrees, and ``SwitchSequence`` applies. Call the methods that change something on every rank.
    """

    def __init__(
        self,
        engine: Engine,
        backend: Backend,
        state: TrainableState,
        window: GradientWindow,
        coordinator: Coordinator,
        condition: Condition,
        advisor: Advisor,
        sequence: SwitchSequence,
        startup: Startup,
    ) -> None:
        self._engine = engine
        self._backend = backend
        self._state = state
        self._window = window
        self._coordinator = coordinator
        self._condition = condition
        self._advisor = advisor
        self._sequence = sequence
        self._config = startup.config
        self._planner = startup.planner
        self._recorded = startup.recorded
        self._schedule = startup.schedule
        self._schedule_state = startup.schedule.state if startup.schedule else ScheduleState()
        """It outlasts a schedule, since a script may load its checkpoint first and call ``set_schedule`` then."""
        self._loaded = LoadedBaseline()
        """It lasts until something else is selected or a step is taken."""
        self._unlisted = Unlisted(self.model, map(self._planner.params.__getitem__, startup.unlisted))
        self.log = TrainingLog(engine)
        self.history = TrainingHistory(self.model, self.catalog)
        self._watcher = ModelWatcher(self.model)
        self._group_watcher = GroupWatcher(state.optimizer)
        self._non_base = created_names(self.model, self.catalog)
        self.switches, self.switch_seconds = 0, 0.0

    def start(self, plan: Plan) -> None:
        self._apply(plan, self._engine.global_steps)
        if self._schedule or self._config.selection_keys:
            self._recorded.write(plan.target)
        self._recorded.freeze_untrainable()
        idle = self._schedule.never_trains() if self._schedule else self._unlisted_rows()
        why = "the schedule never trains" if self._schedule else "the optimizer was not given"
        self._announce(f"; {why} {self.catalog.describe(idle)}" if idle else "")

    def stop(self) -> None:
        self._window.close()
        active = self._state.active
        self._sequence.free_everything()
        self._unlisted.give_back(self._unlisted.params)
        # The optimizer may be given to another engine, which reads each parameter's group from it.
        groups = self._state.optimizer.param_groups
        listed = {param for group in groups for param in group["params"]}
        for name, index in self.groups.items():
            if self._planner.params[name] not in listed and index < len(groups):
                groups[index]["params"].append(self._planner.params[name])
        if self._schedule:
            latest = self._schedule.latest
            # A second initialize must not take the last block for all that may train, but flags set for it do count.
            if self._recorded.read(check_sizes=False) in (active, latest and latest.selected):
                self._recorded.write(self._schedule.baseline)
            if self._config.schedule is None:  # no config will bring it back, and everything would train
                leave_schedule(self.model, self._schedule.source)

    # What others may read

    @property
    def model(self) -> nn.Module:
        return self._planner.model

    @property
    def catalog(self) -> Catalog:
        return self._planner.catalog

    @property
    def groups(self) -> Mapping[str, int]:
        """The param group of each tensor that the optimizer has ever had."""
        return self._planner.groups

    @property
    def listed(self) -> Mapping[str, Listed]:
        return self._planner.listed

    @property
    def restrictions(self) -> RowsByName:
        return self._recorded.restrictions

    @property
    def last_trainable(self) -> RowsByName:
        """What to train after a failure, which may have left the ranks with different sets."""
        return {name: rows for name, rows in self.flagged().items() if name in self.groups}

    @property
    def has_schedule(self) -> bool:
        return self._schedule is not None

    @property
    def schedule_baseline(self) -> RowsByName:
        """What ``auto`` covers, if the flags do not say so."""
        if self._schedule:
            return self._schedule.baseline
        return self._loaded.rows if self._loaded.rows and self.flagged() == self._loaded.flagged else {}

    @property
    def schedule_state(self) -> ScheduleState:
        return self._schedule_state

    @property
    def non_base(self) -> Set[str]:
        """The tensors that may differ from the base model's: ever trainable, in the schedule, rewritten or new."""
        return self._non_base

    # Explicit requests

    def refresh(self, on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Change:
        def propose() -> Proposal:
            wanted = self.scheduled() if self._schedule else self.flagged()
            return Proposal(self._plan_explicit(wanted, on_freeze, group_of), Choice(wanted))

        proposal = self.agree_on("refresh_trainable", propose)
        self.restore_scheduled_flags(proposal.plan.target)
        return self.apply(proposal.plan)

    def select(self, choose: Callable[[], Choice], on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Change:
        def propose() -> Proposal:
            if self._schedule:
                raise schedule_in_the_way()
            choice = choose()
            target = choice.selected
            if choice.scope is not None:
                others = {name: rows for name, rows in self.flagged().items() if name not in choice.scope}
                target = self.catalog.ordered(target | others)
            return Proposal(self._plan_explicit(target, on_freeze, group_of), choice)

        def record() -> None:
            self._recorded.write(proposal.wanted.selected, proposal.wanted.scope)
            self._loaded = LoadedBaseline()
            self._unlisted.forget(map(self._planner.params.__getitem__, proposal.wanted.scope or self._planner.params))

        proposal = self.agree_on("set_trainable", propose)
        return self.apply(proposal.plan, then=record)

    def set_schedule(self, parse: Callable[[], ScheduleSource | None]) -> Change:
        schedule = None

        def propose() -> Proposal:
            nonlocal schedule
            if (source := parse()) is None:
                return self._no_switch()
            baseline = self.schedule_baseline or self.catalog.ordered(self.flagged() | self._unlisted_rows())
            schedule = RunningSchedule(source, baseline, self._planner, copy.deepcopy(self._schedule_state))
            target = schedule.at(self._engine.global_steps).selected
            return Proposal(self._plan_explicit(target, None, None), Choice(target), schedule.to_compare())

        def take_over() -> None:
            if schedule or self._schedule:
                self._recorded.write(plan.target)
                self._schedule, self._loaded = schedule, LoadedBaseline()
                self._unlisted.forget(self._planner.params.values())
            self._schedule_state = schedule.state if schedule else self._schedule_state

        plan = self.agree_on("set_schedule", propose).plan
        return self.apply(plan, then=take_over)

    def reset(self, choose: Callable[[], Choice]) -> None:
        def propose() -> Proposal:
            choice = choose()
            self._window.require_closed(f"reset the optimizer state of {self.catalog.describe(choice.selected)}")
            check_row_support(self._state.optimizer, self.catalog, choice.selected)
            self._sequence.prepare(choice.selected)
            return Proposal(Plan(self._state.active), choice, rows_to_compare(self.catalog, choice.selected, "reset"))

        selected = self.agree_on("reset_optimizer_state", propose).wanted.selected
        rows, late = self._state.by_shard(selected), self._engine.global_steps > 0
        self._sequence.rearrange("reset_optimizer_state", lambda: self._state.store.reset(rows, late))

    def add_group(self, group: dict[str, Any]) -> None:
        """It does not communicate. The ranks compare their groups in the next agreement."""
        self._state.optimizer.add_param_group(group)
        self._unlisted.give_back(self._state.optimizer.param_groups[-1]["params"])
        self._group_watcher.take_last_group()

    def follow_model(self) -> None:
        """Register the modules, parameters and param groups that were added or removed, and switch nothing."""
        if not self._condition.stopped:
            self._agree_on("registering new parameters", self._no_switch, explicit=True)

    def prepare_for(self, *selections: RowsByName) -> None:
        """Call it inside the agreement before ``replace_state``, with the rows that will have state."""
        self._sequence.prepare(*selections)

    def replace_state(self, new: NewState) -> None:
        """Take over the state that a load or a resize has made. The ranks have agreed, and the window is closed."""

        def change() -> RowsByName:
            state = self._state
            self._backend.reduce_into(state.slots)  # there are none now, so every hook comes off
            state.discard(new.discarded)
            if new.change_model:
                new.change_model()
                self._reread_model()
            for cohort in new.cohorts:
                state.add(cohort)
            state.store.split_by_rate()
            if new.trainable is None:
                return state.active
            if new.selection:
                self._recorded.restore(new.selection.flagged, new.selection.restrictions)
                self._loaded = LoadedBaseline(new.selection.schedule_baseline, new.trainable)
                count = min(len(state.optimizer.param_groups), new.selection.first_groups)
                known = {name: index for name, index in self.groups.items() if index < count}
                self._planner.groups = known | dict(new.selection.groups)
                self._group_watcher.accept()
                self._advisor.expect_gradients(new.trainable)
                self._window.close()
            state.cover(new.trainable, self.groups, late=self._engine.global_steps > 0)
            return new.trainable

        self._sequence.replace(change)

    def restore_progress(self, history: dict[str, Any] | None, state: ScheduleState, names: Mapping[str, str]) -> None:
        """Go on from these records. ``names`` gives the present name of each tensor in them."""
        self.history.restore(history, names, self.catalog)
        self._schedule_state = state.renamed(names)
        if self._schedule:
            self._schedule.go_on_from(self._schedule_state)

    def mark_non_base(self, names: Iterable[str]) -> None:
        new = set(names) - self._non_base
        self._non_base |= new
        mark_created(self.model, new)

    # For the training loop

    @property
    def modules(self) -> Sequence[nn.Module]:
        return self._watcher.modules

    def count_step(self, norms: Mapping[str, float]) -> None:
        """A step has been applied, to the tensors whose gradients had these norms."""
        self.history.count_step(norms)
        self._loaded = LoadedBaseline()
        if self._schedule:
            self._schedule.schedule.observe(self._engine.global_steps, norms)

    def model_needs_following(self) -> bool:
        return self._config.auto_refresh and self._watcher.changed()

    def is_up_to_date(self, all_may_be_frozen: bool) -> bool:
        """Whether this rank sees nothing to follow. If it alone sees something, the others' next agreement raises."""
        try:
            self._condition.require_sound()
            if self._watcher.changed() or self._group_watcher.changed():
                return False
            active = self._state.active
            self._planner.check(active)
            if self._schedule:
                return self.scheduled() == active != {}
            return (flagged := self.flagged()) == active != {} or (all_may_be_frozen and not flagged)
        except Exception:  # it is raised again inside the agreement
            return False

    def flagged(self) -> RowsByName:
        """What the flags and row restrictions ask for."""
        return self._recorded.read()

    def scheduled(self, step: int | None = None) -> RowsByName:
        assert self._schedule
        return self._schedule.at(self._engine.global_steps if step is None else step).selected

    def restore_scheduled_flags(self, selected: RowsByName | None = None) -> None:
        """A schedule owns the flags, whatever a callback or an adapter library has done to them."""
        if self._schedule:
            self._recorded.write(selected or self._state.active)

    def require_sound(self) -> None:
        self._condition.require_sound()

    def require_auto_refresh(self, event: str) -> None:
        if not self._config.auto_refresh:
            raise SwitchError(
                f"{event}, and auto_refresh is off; call engine.optimizer.refresh_trainable() between steps, "
                "or undo the change"
            )

    def describe_active(self) -> str:
        if self._schedule and (phase := self._schedule.latest) and phase.selected == self._state.active:
            return phase.label
        return name_some(self.catalog.labels(self._state.active), limit=3)

    def _announce(self, note: str) -> None:
        """A schedule may be about to switch, and the line tells of the next step."""
        step, label, selected = self._engine.global_steps, self.describe_active(), self._state.active
        if self._schedule:
            # A function need not be defined after the last step. If there is another, its forward will raise.
            with suppress(Exception):
                label, selected = self._schedule.at(step).label, self._schedule.at(step).selected
        self.log.announce(step, label, selected, self.catalog, note)

    def report_load(self, path: object) -> None:
        self._announce(f" after loading {path}")
        phase = self._schedule.latest if self._schedule else None
        if phase is None or phase.selected == self._state.active:  # otherwise the coming switch reports
            monitor.send_selection(self._engine, self.catalog, self._state.active, phase)

    def describe_difference(self, target: RowsByName) -> str:
        active = self._state.active
        return name_some(self.catalog.labels(subtract(target, active)) + self.catalog.labels(subtract(active, target)))

    # Plan, agree, apply

    def plan(self, target: RowsByName, on_freeze: OnFreeze | None = None, group_of: GroupOf | None = None) -> Plan:
        return self._plan(target, self._config.on_switch if on_freeze is None else check_on_freeze(on_freeze), group_of)

    def plan_for_flags(self, target: RowsByName) -> Plan:
        """As in PyTorch, what a flag freezes keeps its state. Before the first step there is none worth keeping."""
        return self._plan(target, self._config.on_freeze or ("rest" if self._has_trained() else "drop"), None)

    def _plan(self, target: RowsByName, on_freeze: Fate, group_of: GroupOf | None) -> Plan:
        if target and target == self._state.active:
            return Plan(target)
        return self._planner.plan(target, self._state.active, self._state.store.frozen_rows(), on_freeze, group_of)

    def agree_on(
        self, operation: str, propose: Callable[[], Proposal], explicit: bool = True, before_forward: bool = False
    ) -> Proposal:
        def checked() -> Proposal:
            self._condition.require_sound()
            proposal = propose()
            self._planner.check(proposal.plan.target)  # a hook may have been added since the last switch
            if plan := proposal.plan:
                self._sequence.prepare(plan.target, plan.leaving, plan.resuming, plan.joining)
            return proposal

        self._condition.require_running()
        return self._agree_on(operation, checked, explicit, before_forward)

    def apply(self, plan: Plan, step: int | None = None, then: Callable[[], None] = lambda: None) -> Change:
        """Carry out a plan on which the ranks have agreed. ``step`` is the first that trains with it.

        ``then`` records the request, and is not called if the switch fails.
        """
        first_step = self._engine.global_steps if step is None else step
        seconds = self._apply(plan, first_step, then)
        if plan:
            self.switches += 1
            self.switch_seconds += seconds
            label = self._schedule.at(first_step).label if self._schedule else self.describe_active()
            self.log.switch(first_step, label, plan.target, self.catalog, seconds)
        return plan.change(self.catalog)

    def _apply(self, plan: Plan, first_step: int, then: Callable[[], None] = lambda: None) -> float:
        """Returns the seconds that it took."""
        began = time.perf_counter()
        rounds = plan.on_freeze == "drop" and self._state.would_lose_bits(plan.leaving) and self._has_trained()
        stochastic = self._config.drop_rounding == "stochastic"
        rounded_away = self._state.likely_rounded_away(plan.leaving) if rounds and not stochastic else []
        if plan:
            self._sequence.apply(plan, self.groups, self.catalog, first_step, rounds=rounds and stochastic)
        then()
        if self._schedule:
            self.mark_non_base(self._schedule.may_train)
        seconds = time.perf_counter() - began
        if plan:
            self._planner.groups.update(plan.groups)
            self._unlisted.forget(self._planner.params[name] for name in plan.target)
            self.mark_non_base(plan.joining)
            mark_trained(self.model, plan.joining)
            phase = self._schedule.at(first_step) if self._schedule else None
            monitor.send_selection(self._engine, self.catalog, plan.target, phase, seconds)
            self._advisor.after_switch(plan, rounded_away, scheduled=self.has_schedule)
        return seconds

    def _has_trained(self) -> bool:
        return self._engine.global_steps > 0 or any(cohort.steps for cohort in self._state.store.cohorts)

    def _unlisted_rows(self) -> RowsByName:
        tensors, unlisted = self.catalog.tensors, self._unlisted.params
        return {name: tensors[name].all_rows for name, param in self._planner.params.items() if param in unlisted}

    def _agree_on(
        self, operation: str, propose: Callable[[], Proposal], explicit: bool, before_forward: bool = False
    ) -> Proposal:
        """Changes to the model and the groups come first, in rounds of their own, since a proposal builds on them."""

        def prepare() -> ModelChanges | GroupChanges | Proposal:
            if self._watcher.changed():
                changes = self._watcher.changes()
                if not explicit:
                    self.require_auto_refresh(f"the model changed at {changes}")
                self._window.require_closed(f"register the change to the model at {changes}")
                self._sequence.prepare()
                return changes
            # A failed load may have left the groups half restored, and the next load replaces them.
            if self._group_watcher.changed() and not self._condition.damage:
                self._sequence.prepare()
                return self._group_watcher.changes(self._planner.params)
            return propose()

        def to_compare(prepared: ModelChanges | GroupChanges | Proposal) -> ToCompare:
            if isinstance(prepared, Proposal):
                so_far = {} if explicit else self._backend.describe_passes()
                return {**prepared.to_compare, **prepared.plan.to_compare(self.catalog), **so_far}
            return prepared.to_compare()

        while True:
            with self._coordinator.vote(operation) as vote:
                vote.must_match |= to_compare(prepared := prepare())
                vote.forward_seen = self._window.forward_seen
                vote.stale_weights = before_forward and self._backend.has_stale_weights()
            if isinstance(prepared, Proposal):
                self._window.note_forward_of_any_rank(vote.forward_seen)
                if before_forward and not vote.stale_weights:
                    self._backend.trust_weights()
                return prepared
            if isinstance(prepared, ModelChanges):
                self._apply_model_changes(prepared)
            else:
                self._apply_group_changes(prepared)

    def _no_switch(self) -> Proposal:
        return Proposal(Plan(self._state.active), Choice(self._state.active))

    def _plan_explicit(self, target: RowsByName, on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Plan:
        plan = self.plan(target, on_freeze, group_of)
        if plan:
            self._window.require_closed(f"switch {self.describe_difference(target)}")
        return plan

    # Changes to the model and to the optimizer

    def _apply_group_changes(self, changes: GroupChanges) -> None:
        state = self._state
        moved = {state.shards[name]: to for name, to in changes.members.items() if self.groups.get(name, to) != to}
        if moved:
            self._sequence.rearrange("add_param_group", lambda: state.store.regroup(moved))
        self._planner.groups.update(changes.members)
        self._unlisted.give_back(self._planner.params[name] for name in changes.members)
        self._group_watcher.accept()
        self._advisor.on_added_groups(self._engine.lr_scheduler, changes.count)

    def _apply_model_changes(self, changes: ModelChanges) -> None:
        self.replace_state(
            NewState(discarded=changes.removed, change_model=lambda: self._backend.follow_model(changes))
        )
        self.mark_non_base(changes.added)
        if self._schedule or self._loaded.rows:
            added = {name: rows for name, rows in self.flagged().items() if name in changes.added}
            self._loaded.add(added)
            if self._schedule:
                self._schedule.baseline |= added

    def _reread_model(self) -> None:
        """Read the model's names and shapes again. A parameter whose shape has changed must have no state."""
        before, state = self.catalog.tensors, self._state
        history, renamed = self.history.record(), self._planner.reread()
        state.store.rates.factors.follow(self.catalog)
        self.restore_progress(history, self._schedule_state, renamed)
        self._watcher.accept()
        self._recorded = RecordedSelection(self.model, self.catalog, self._planner.params)
        staying = {renamed[name]: shard for name, shard in state.shards.items() if name in renamed}
        shards = []
        for name, info in self.catalog.tensors.items():
            shard = staying.get(name)
            if shard is None or shard.info.shape != info.shape:
                shard = self._backend.shard(info, self._planner.params[name])
            shard.info = info
            shards.append(shard)
        state.rename(shards, self.catalog.ordered({renamed[name]: rows for name, rows in state.active.items()}))
        self._non_base = {renamed[name] for name in self._non_base if name in renamed}
        self._loaded.follow(before, renamed, self.catalog)
        if self._schedule:
            self._schedule.rebind(before, renamed)


def schedule_in_the_way() -> SwitchError:
    return SwitchError("a schedule decides what trains; end it first with set_schedule(target, None)")
