"""The calls that change the trainable set. Every switch is plan, agree, apply."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..checkpoint.provenance import created_names, mark_created
from ..config import OnFreeze, check_on_freeze
from ..distributed.agreement import Facts, agree
from ..errors import SwitchError, name_some
from ..schedules import ScheduleSource
from ..selection import RowsByName, subtract
from ..state.trainable_state import TrainableState
from ..zero3 import backend as stock
from .advice import Advisor
from .model_changes import ModelChanges, Structure
from .plan import Change, GroupOf, Plan, row_facts
from .row_restrictions import Marks, Request, leave_request
from .running_schedule import Scheduler
from .startup import Startup


@dataclass
class Window:
    """What has happened since the last step; the same on every rank."""

    received: set[int] = field(default_factory=set)
    """Ids of the parameters that got a gradient. The window is open once there is one."""
    forward_seen: bool = False
    """A graph may be waiting for its backward."""


@dataclass(frozen=True)
class Choice:
    """An explicit selection, and the tensors that it speaks for if not all of the model's."""

    selected: RowsByName
    scope: set[str] | None = None


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    wanted: Choice
    """What the caller, the flags or the schedule asked for. Inside a window the plan may fall short of it."""
    facts: Facts = field(default_factory=dict)
    """What the ranks must agree on beside the plan."""


class Switcher:
    def __init__(self, engine: Any, zero: stock.Stock, startup: Startup) -> None:
        self._engine = engine
        self.config = startup.config
        self.planner = startup.planner
        self.marks = startup.marks
        self.scheduler = startup.scheduler
        self.group = zero.dp_process_group
        self.state = TrainableState(zero, self.planner)
        self.structure = Structure(engine, zero)
        self.window = Window()
        self.advisor = Advisor()
        self.reached: set[str] = created_names(self.planner.model, self.planner.catalog)
        """Tensors that are not, or may not stay, the base model's: ever trainable, in a schedule's reach, or new."""
        self.switches, self.switch_seconds = 0, 0.0

    def start(self, plan: Plan) -> None:
        if self.scheduler or self.config.selection_keys:
            self.marks.write(plan.target)
        self.apply(plan)
        self.switches, self.switch_seconds = 0, 0.0

    def stop(self) -> None:
        self.state.clear()
        if self.scheduler:
            # Or a second initialize would take the last block for all that may train.
            self.marks.write(self.scheduler.baseline)
            if self.config.schedule is None:  # no config will bring it back, and everything would train
                leave_request(self.planner.model, Request(schedule=self.scheduler.source))

    # Explicit requests

    def refresh(self, on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Change:
        def propose() -> Proposal:
            wanted = self.scheduled() if self.scheduler else self.marks.read()
            return Proposal(self._plan_explicit(wanted, on_freeze, group_of), Choice(wanted))

        proposal = self.agree_on("refresh_trainable", propose)
        self.restore_scheduled_flags(proposal.plan.target)
        return self.apply(proposal.plan)

    def select(self, choose: Callable[[], Choice], on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Change:
        def propose() -> Proposal:
            if self.scheduler:
                raise schedule_in_the_way()
            choice = choose()
            target = choice.selected
            if choice.scope is not None:
                others = {name: rows for name, rows in self.marks.read().items() if name not in choice.scope}
                target = self.planner.catalog.ordered(target | others)
            return Proposal(self._plan_explicit(target, on_freeze, group_of), choice)

        proposal = self.agree_on("set_trainable", propose)
        self.marks.write(proposal.wanted.selected, only=proposal.wanted.scope)
        return self.apply(proposal.plan)

    def set_schedule(self, parse: Callable[[], ScheduleSource | None]) -> Change:
        scheduler = None

        def propose() -> Proposal:
            nonlocal scheduler
            self.require_closed("change the schedule")
            if (source := parse()) is None:
                return Proposal(Plan(self.state.active), Choice(self.state.active))
            scheduler = Scheduler(
                source, self.scheduler.baseline if self.scheduler else self.marks.read(), self.planner
            )
            target = scheduler.at(self._engine.global_steps).selected
            return Proposal(self.plan(target), Choice(target), scheduler.facts())

        plan = self.agree_on("set_schedule", propose).plan
        if scheduler or self.scheduler:
            self.marks.write(plan.target)
        self.scheduler = scheduler
        return self.apply(plan)

    def reset(self, choose: Callable[[], Choice]) -> None:
        def propose() -> Proposal:
            choice, catalog = choose(), self.planner.catalog
            self.require_closed(f"reset the optimizer state of {catalog.describe(choice.selected)}")
            self.planner.check_rows(choice.selected)
            return Proposal(Plan(self.state.active), choice, row_facts(catalog, choice.selected, "reset"))

        self.state.reset(self.agree_on("reset_optimizer_state", propose).wanted.selected)

    def take_in(self) -> None:
        """Take in added and removed modules and parameters, and switch nothing."""
        self.agree_on("taking in new parameters", lambda: Proposal(Plan(self.state.active), Choice({})))

    def reach(self, names: Iterable[str]) -> None:
        new = set(names) - self.reached
        self.reached |= new
        mark_created(self.planner.model, new)

    def require_closed(self, action: str) -> None:
        if self.window.received:
            raise SwitchError(
                f"cannot {action} in the middle of an accumulation window: gradients are waiting for step(). "
                "Do it after the step, or discard them first with engine.optimizer.zero_grad()"
            )

    def restore_scheduled_flags(self, selected: RowsByName | None = None) -> None:
        """A schedule owns the flags, whatever a callback or an adapter library has done to them."""
        if self.scheduler:
            self.marks.write(selected or self.state.active)

    def scheduled(self, step: int | None = None) -> RowsByName:
        assert self.scheduler
        return self.scheduler.at(self._engine.global_steps if step is None else step).selected

    def require_auto_refresh(self, event: str) -> None:
        if not self.config.auto_refresh:
            raise SwitchError(
                f"{event}, and auto_refresh is off; call engine.optimizer.refresh_trainable() between steps, "
                "or undo the change"
            )

    # Plan, agree, apply

    def _plan_explicit(
        self, target: RowsByName, on_freeze: OnFreeze | None = None, group_of: GroupOf | None = None
    ) -> Plan:
        plan = self.plan(target, on_freeze, group_of)
        if plan:
            self.require_closed(f"switch {self.describe_difference(target)}")
        return plan

    def plan(self, target: RowsByName, on_freeze: OnFreeze | None = None, group_of: GroupOf | None = None) -> Plan:
        on_freeze = self.config.on_freeze if on_freeze is None else check_on_freeze(on_freeze)
        if target and target == self.state.active:
            return Plan(target)
        return self.planner.plan(target, self.state.active, self.state.store.frozen_rows(), on_freeze, group_of)

    def agree_on(self, operation: str, propose: Callable[[], Proposal], explicit: bool = True) -> Proposal:
        """Changes to the model come first, in a round of their own: a proposal is made in the model's new names."""

        def prepare() -> ModelChanges | Proposal:
            if not self.structure.changed():
                return propose()
            changes = self.structure.changes()
            if not explicit:
                self.require_auto_refresh(f"the model changed at {changes}")
            self.require_closed(f"take in the change to the model at {changes}")
            return changes

        def facts(prepared: ModelChanges | Proposal) -> Facts:
            if isinstance(prepared, ModelChanges):
                return prepared.facts()
            return {**prepared.plan.facts(self.planner.catalog), **prepared.facts}

        while isinstance(prepared := agree(self.group, operation, prepare, facts), ModelChanges):
            self._take_in(prepared)
        return prepared

    def apply(self, plan: Plan, step: int | None = None) -> Change:
        step = self._engine.global_steps if step is None else step
        if self.scheduler:
            self.reach(self.scheduler.reach)
        if not plan:
            return Change()
        began = time.perf_counter()
        stochastic = self.config.drop_rounding == "stochastic"
        lost = [] if stochastic or plan.on_freeze != "drop" else self.state.likely_rounded_away(plan.leaving)
        self.state.apply(plan, keep_gradients=bool(self.window.received), rounding_step=step if stochastic else None)
        seconds = time.perf_counter() - began
        self.switches += 1
        self.switch_seconds += seconds
        self.planner.groups.update(plan.groups)
        self.reach(plan.joining)
        if self.scheduler:
            self.scheduler.report(self._engine, step, seconds)
        self.advisor.after_switch(plan, self.planner.catalog, lost, scheduled=self.scheduler is not None)
        return plan.change(self.planner.catalog)

    def describe_difference(self, target: RowsByName) -> str:
        catalog, active = self.planner.catalog, self.state.active
        return name_some(catalog.labels(subtract(target, active)) + catalog.labels(subtract(active, target)))

    # Changes to the model

    @torch.inference_mode(False)
    def _take_in(self, changes: ModelChanges) -> None:
        self.state.remove(changes.removed)
        self.structure.take_in(changes)
        self.rebind()
        self.state.activate(self.state.active)
        self.reach(changes.added)
        if self.scheduler:
            self.scheduler.baseline |= {name: rows for name, rows in self.marks.read().items() if name in changes.added}

    def rebind(self) -> None:
        """Read the model's names and shapes again. A parameter whose shape has changed must have no state."""
        before = self.planner.catalog.tensors
        renamed = self.planner.reread()
        catalog = self.planner.catalog
        self.marks = Marks(self.planner.model, catalog, self.planner.params)
        self.state.rebind(self.planner, renamed)
        self.reached = {renamed[name] for name in self.reached if name in renamed}
        if self.scheduler:
            self.scheduler.rebind(before, renamed)


def schedule_in_the_way() -> SwitchError:
    return SwitchError("a schedule decides what trains; end it first with set_schedule(target, None)")
