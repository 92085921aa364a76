"""The calls that change the trainable set. Every switch is plan, agree, apply."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from ..checkpoint.provenance import created_names, mark_created
from ..compat import Engine
from ..config import OnFreeze, check_on_freeze
from ..distributed.agreement import ToCompare, agree
from ..errors import SwitchError, name_some
from ..schedules import ScheduleSource
from ..selection import Catalog, RowsByName, subtract
from ..state.trainable_state import TrainableState
from .advice import Advisor
from .backend import Backend
from .model_changes import ModelChanges, ModelWatcher
from .new_state import NewState
from .pending_requests import Request, leave_request
from .plan import Change, GroupOf, Plan, check_row_support, rows_to_compare
from .row_restrictions import RecordedSelection
from .running_schedule import RunningSchedule
from .startup import Startup
from .window import Window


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

    Every change to the trainable set goes through ``_switch``. Call the methods that change something on every rank.
    """

    def __init__(
        self,
        engine: Engine,
        backend: Backend,
        state: TrainableState,
        window: Window,
        advisor: Advisor,
        startup: Startup,
    ) -> None:
        self._engine = engine
        self._backend = backend
        self._state = state
        self._window = window
        self._advisor = advisor
        self._config = startup.config
        self._planner = startup.planner
        self._recorded = startup.recorded
        self._schedule = startup.schedule
        self._watcher = ModelWatcher(self.model)
        self._non_base = created_names(self.model, self.catalog)
        self.switches, self.switch_seconds = 0, 0.0
        if self._schedule or self._config.selection_keys:
            self._recorded.write(startup.plan.target)
        self.apply(startup.plan)
        self.switches, self.switch_seconds = 0, 0.0  # the first set does not count

    def stop(self) -> None:
        self._window.close()
        self.replace_state(NewState(discarded=self.catalog.tensors))
        if self._schedule:
            # Otherwise a second initialize would take the last block for all that may train.
            self._recorded.write(self._schedule.baseline)
            if self._config.schedule is None:  # no config will bring it back, and everything would train
                leave_request(self.model, Request(schedule=self._schedule.source))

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
    def restrictions(self) -> RowsByName:
        return self._recorded.restrictions

    @property
    def has_schedule(self) -> bool:
        return self._schedule is not None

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

        proposal = self.agree_on("set_trainable", propose)
        self._recorded.write(proposal.wanted.selected, only=proposal.wanted.scope)
        return self.apply(proposal.plan)

    def set_schedule(self, parse: Callable[[], ScheduleSource | None]) -> Change:
        schedule = None

        def propose() -> Proposal:
            nonlocal schedule
            self._window.require_closed("change the schedule")
            if (source := parse()) is None:
                return self._no_switch()
            baseline = self._schedule.baseline if self._schedule else self.flagged()
            schedule = RunningSchedule(source, baseline, self._planner)
            target = schedule.at(self._engine.global_steps).selected
            return Proposal(self.plan(target), Choice(target), schedule.to_compare())

        plan = self.agree_on("set_schedule", propose).plan
        if schedule or self._schedule:
            self._recorded.write(plan.target)
        self._schedule = schedule
        return self.apply(plan)

    def reset(self, choose: Callable[[], Choice]) -> None:
        def propose() -> Proposal:
            choice = choose()
            self._window.require_closed(f"reset the optimizer state of {self.catalog.describe(choice.selected)}")
            check_row_support(self._state.optimizer, self.catalog, choice.selected)
            return Proposal(Plan(self._state.active), choice, rows_to_compare(self.catalog, choice.selected, "reset"))

        selected = self.agree_on("reset_optimizer_state", propose).wanted.selected
        # The set stays, so the slots and ZeRO's prefetch trace do too.
        with torch.inference_mode(False):
            get_accelerator().synchronize()
            self._state.reset(selected)
            get_accelerator().synchronize()
            self._state.memory.free_spares()

    def follow_model(self) -> None:
        """Register the modules and parameters that were added or removed, and switch nothing."""
        self.agree_on("registering new parameters", self._no_switch)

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
            if new.trainable is None:
                return state.active
            if new.selection:
                self._recorded.restore(new.selection.flagged, new.selection.restrictions)
                self._planner.groups.update(new.selection.groups)
                self._advisor.expect_gradients(new.trainable)
                self._window.close()
            state.cover(new.trainable, self.groups)
            return new.trainable

        self._switch(change)

    def mark_non_base(self, names: Iterable[str]) -> None:
        new = set(names) - self._non_base
        self._non_base |= new
        mark_created(self.model, new)

    # For the training loop

    @property
    def modules(self) -> Sequence[nn.Module]:
        return self._watcher.modules

    def model_needs_following(self) -> bool:
        return self._config.auto_refresh and self._watcher.changed()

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

    def require_auto_refresh(self, event: str) -> None:
        if not self._config.auto_refresh:
            raise SwitchError(
                f"{event}, and auto_refresh is off; call engine.optimizer.refresh_trainable() between steps, "
                "or undo the change"
            )

    def describe_difference(self, target: RowsByName) -> str:
        active = self._state.active
        return name_some(self.catalog.labels(subtract(target, active)) + self.catalog.labels(subtract(active, target)))

    # Plan, agree, apply

    def plan(self, target: RowsByName, on_freeze: OnFreeze | None = None, group_of: GroupOf | None = None) -> Plan:
        on_freeze = self._config.on_freeze if on_freeze is None else check_on_freeze(on_freeze)
        if target and target == self._state.active:
            return Plan(target)
        return self._planner.plan(target, self._state.active, self._state.store.frozen_rows(), on_freeze, group_of)

    def agree_on(self, operation: str, propose: Callable[[], Proposal], explicit: bool = True) -> Proposal:
        """Changes to the model come first, in a round of their own, because a proposal uses the model's new names."""

        def prepare() -> ModelChanges | Proposal:
            if not self._watcher.changed():
                return propose()
            changes = self._watcher.changes()
            if not explicit:
                self.require_auto_refresh(f"the model changed at {changes}")
            self._window.require_closed(f"register the change to the model at {changes}")
            return changes

        def to_compare(prepared: ModelChanges | Proposal) -> ToCompare:
            if isinstance(prepared, ModelChanges):
                return prepared.to_compare()
            return {**prepared.plan.to_compare(self.catalog), **prepared.to_compare}

        while isinstance(prepared := agree(self._backend.group, operation, prepare, to_compare), ModelChanges):
            self._apply_model_changes(prepared)
        return prepared

    def apply(self, plan: Plan, step: int | None = None) -> Change:
        """Carry out a plan on which the ranks have agreed. ``step`` is the first that trains with it."""
        state, first_step = self._state, self._engine.global_steps if step is None else step
        if self._schedule:
            self.mark_non_base(self._schedule.may_train)
        if not plan:
            return Change()
        began = time.perf_counter()
        drops, stochastic = plan.on_freeze == "drop", self._config.drop_rounding == "stochastic"
        rounded_away = state.likely_rounded_away(plan.leaving) if drops and not stochastic else []

        def change() -> RowsByName:
            if drops and stochastic:
                self._backend.publish_weights(state.round_stochastically(plan.leaving, first_step))
            state.freeze(plan.leaving, plan.on_freeze)
            state.thaw(plan.resuming, plan.joining, plan.groups)
            return plan.target

        self._switch(change)
        seconds = time.perf_counter() - began
        self.switches += 1
        self.switch_seconds += seconds
        self._planner.groups.update(plan.groups)
        self.mark_non_base(plan.joining)
        if self._schedule:
            self._schedule.report(self._engine, first_step, seconds)
        self._advisor.after_switch(plan, self.catalog, rounded_away, scheduled=self.has_schedule)
        return plan.change(self.catalog)

    @torch.inference_mode(False)
    def _switch(self, change_cohorts: Callable[[], RowsByName]) -> None:
        """The one switch sequence. ``change_cohorts`` frees what leaves, allocates what joins, and returns the set."""
        self._backend.suspend()
        # Inside a window a switch can only freeze, and what stays keeps its gradient.
        self._state.free_gradients(keep_slots=self._window.is_open)
        self._state.activate(change_cohorts())
        self._backend.reduce_into(self._state.slots)
        # The reduce and all-gather streams do not wait for the one that filled the new buffers.
        get_accelerator().synchronize()

    def _no_switch(self) -> Proposal:
        return Proposal(Plan(self._state.active), Choice(self._state.active))

    def _plan_explicit(self, target: RowsByName, on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Plan:
        plan = self.plan(target, on_freeze, group_of)
        if plan:
            self._window.require_closed(f"switch {self.describe_difference(target)}")
        return plan

    # Changes to the model

    def _apply_model_changes(self, changes: ModelChanges) -> None:
        self.replace_state(
            NewState(discarded=changes.removed, change_model=lambda: self._backend.follow_model(changes))
        )
        self.mark_non_base(changes.added)
        if self._schedule:
            self._schedule.baseline |= {name: rows for name, rows in self.flagged().items() if name in changes.added}

    def _reread_model(self) -> None:
        """Read the model's names and shapes again. A parameter whose shape has changed must have no state."""
        before, state = self.catalog.tensors, self._state
        renamed = self._planner.reread()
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
        if self._schedule:
            self._schedule.rebind(before, renamed)


def schedule_in_the_way() -> SwitchError:
    return SwitchError("a schedule decides what trains; end it first with set_schedule(target, None)")
