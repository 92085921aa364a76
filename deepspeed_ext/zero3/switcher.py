"""When the trainable set may change, and to what. Every switch is plan, agree, apply."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..config import OnFreeze, check_on_freeze
from ..errors import SwitchError, name_some
from ..schedules import ScheduleSource
from ..selection import RowsByName, subtract, unite
from . import stock
from .advice import Advisor
from .backward_stop import BackwardStop
from .consensus import Facts, agree
from .marks import Marks, Request, created_names, leave_request
from .plan import Change, GroupOf, Plan, row_facts
from .scheduling import Scheduler
from .startup import Startup
from .state import TrainableState
from .structure import Edits, Structure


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
class _Proposal:
    plan: Plan
    wanted: Choice
    """What the caller, the flags or the schedule asked for. Inside a window the plan may fall short of it."""
    facts: Facts = field(default_factory=dict)
    """What the ranks must agree on beside the plan."""


class Switcher:
    def __init__(self, engine: Any, zero: stock.Stock, startup: Startup) -> None:
        self._engine = engine
        self._zero = zero
        self.config = startup.config
        self.planner = startup.planner
        self.marks = startup.marks
        self.scheduler = startup.scheduler
        self.group = zero.dp_process_group
        self.state = TrainableState(zero, self.planner)
        self.structure = Structure(engine, zero)
        self.backward_stop = BackwardStop(zero.module)
        self.window = Window()
        self.advisor = Advisor()
        self.reached: set[str] = created_names(self.planner.model, self.planner.catalog)
        """Tensors that are not, or may not stay, the base model's: ever trainable, in a schedule's reach, or new."""
        self.switches, self.switch_seconds = 0, 0.0

    def start(self, plan: Plan) -> None:
        if self.scheduler or self.config.selection_keys:
            self.marks.write(plan.target)
        self._apply(plan)
        self.switches, self.switch_seconds = 0, 0.0

    def stop(self) -> None:
        self.state.clear()
        self.backward_stop.restore()
        if self.scheduler:
            # Or a second initialize would take the last block for all that may train.
            self.marks.write(self.scheduler.baseline)
            if self.config.schedule is None:  # no config will bring it back, and everything would train
                leave_request(self.planner.model, Request(schedule=self.scheduler.source))

    # Explicit requests

    def refresh(self, on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Change:
        def propose() -> _Proposal:
            wanted = self._scheduled() if self.scheduler else self.marks.read()
            return _Proposal(self._plan_explicit(wanted, on_freeze, group_of), Choice(wanted))

        proposal = self._agree("refresh_trainable", propose)
        self.restore_scheduled_flags(proposal.plan.target)
        return self._apply(proposal.plan)

    def select(self, choose: Callable[[], Choice], on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Change:
        def propose() -> _Proposal:
            if self.scheduler:
                raise schedule_in_the_way()
            choice = choose()
            target = choice.selected
            if choice.scope is not None:
                others = {name: rows for name, rows in self.marks.read().items() if name not in choice.scope}
                target = self.planner.catalog.ordered(target | others)
            return _Proposal(self._plan_explicit(target, on_freeze, group_of), choice)

        proposal = self._agree("set_trainable", propose)
        self.marks.write(proposal.wanted.selected, only=proposal.wanted.scope)
        return self._apply(proposal.plan)

    def set_schedule(self, parse: Callable[[], ScheduleSource | None]) -> Change:
        scheduler = None

        def propose() -> _Proposal:
            nonlocal scheduler
            self.require_closed("change the schedule")
            if (source := parse()) is None:
                return _Proposal(Plan(self.state.active), Choice(self.state.active))
            scheduler = Scheduler(
                source, self.scheduler.baseline if self.scheduler else self.marks.read(), self.planner
            )
            target = scheduler.at(self._engine.global_steps).selected
            return _Proposal(self._plan(target), Choice(target), scheduler.facts())

        plan = self._agree("set_schedule", propose).plan
        if scheduler or self.scheduler:
            self.marks.write(plan.target)
        self.scheduler = scheduler
        return self._apply(plan)

    def reset(self, choose: Callable[[], Choice]) -> None:
        def propose() -> _Proposal:
            choice, catalog = choose(), self.planner.catalog
            self.require_closed(f"reset the optimizer state of {catalog.describe(choice.selected)}")
            self.planner.check_rows(choice.selected)
            return _Proposal(Plan(self.state.active), choice, row_facts(catalog, choice.selected, "reset"))

        self.state.reset(self._agree("reset_optimizer_state", propose).wanted.selected)

    def take_in(self) -> None:
        """Take in added and removed modules and parameters, and switch nothing."""
        self._agree("taking in new parameters", lambda: _Proposal(Plan(self.state.active), Choice({})))

    def require_closed(self, action: str) -> None:
        if self.window.received:
            raise SwitchError(
                f"cannot {action} in the middle of an accumulation window: gradients are waiting for step(). "
                "Do it after the step, or discard them first with engine.optimizer.zero_grad()"
            )

    # The training loop

    def before_forward(self) -> None:
        if not torch.is_grad_enabled():
            # ZeRO cannot run a model with parameters that it does not know, so only those cannot wait.
            if self.config.auto_refresh and self.structure.changed():
                self.take_in()
            return
        if self.scheduler:
            self._follow_schedule("a forward pass", self._engine.global_steps)
        else:
            self._follow_flags("a forward pass", self._target_for_forward)
        self.backward_stop.update(self.structure.modules)
        self.window.forward_seen = True

    def before_save(self) -> None:
        """Follow flags that a callback has just flipped, so that a checkpoint holds the set that trains next."""
        if self.scheduler:
            self.take_in()
            self.restore_scheduled_flags()
        else:
            self._follow_flags("save_checkpoint", self._target_for_forward)

    def before_step(self) -> bool:
        """Check once more, for callers that bypass the root module. Returns whether there is anything to update."""
        if self.scheduler:
            self._follow_schedule("step()", self._engine.global_steps)
            return True
        return bool(self._follow_flags("step()", self._target_for_step) or self.window.received)

    def after_step(self) -> None:
        window, self.window, shards = self.window, Window(), self.state.shards
        self.advisor.after_step(name for name in self.state.active if shards[name].id not in window.received)
        if self.scheduler and not window.forward_seen:
            # This caller bypasses the root module, so no forward will make the next switch.
            self._follow_schedule("step()", self._engine.global_steps + 1)

    def restore_scheduled_flags(self, selected: RowsByName | None = None) -> None:
        """A schedule owns the flags, whatever a callback or an adapter library has done to them."""
        if self.scheduler:
            self.marks.write(selected or self.state.active)

    def _follow_schedule(self, operation: str, step: int) -> None:
        def propose() -> _Proposal:
            wanted = self._scheduled(step)
            if self.window.received and wanted != self.state.active:
                raise SwitchError(
                    f"the schedule switches at step {step}, but gradients came before any forward of the root module. "
                    "If you call submodules and not the model, call refresh_trainable() before each step's first call"
                )
            return _Proposal(self._plan_explicit(wanted), Choice(wanted))

        plan = self._agree(operation, propose, explicit=False).plan
        self.restore_scheduled_flags(plan.target)
        self._apply(plan, step)

    def _scheduled(self, step: int | None = None) -> RowsByName:
        assert self.scheduler
        return self.scheduler.at(self._engine.global_steps if step is None else step).selected

    def _follow_flags(self, operation: str, target_for: Callable[[RowsByName], RowsByName]) -> RowsByName:
        def propose() -> _Proposal:
            wanted, active = self.marks.read(), self.state.active
            if wanted == active:
                return _Proposal(Plan(active), Choice(wanted))
            # A freeze that has to wait is not in the plan, yet it already changes this rank's backward.
            frozen = row_facts(self.planner.catalog, subtract(active, wanted), "freeze")
            # With everything frozen the model only passes gradients on, like a discriminator in the generator's step.
            if not wanted:
                return _Proposal(Plan(active), Choice(wanted), frozen)
            self._require_auto_refresh(f"requires_grad changed on {self._describe_difference(wanted)}")
            return _Proposal(self._plan(target_for(wanted)), Choice(wanted), frozen)

        proposal = self._agree(operation, propose, explicit=False)
        self._apply(proposal.plan)
        return proposal.wanted.selected

    def _target_for_forward(self, wanted: RowsByName) -> RowsByName:
        active = self.state.active
        if self.window.received:
            self._refuse_thaw(subtract(wanted, active))
            return active
        # An earlier forward may still send a gradient to what is frozen now, so that freeze waits as well.
        return self.planner.catalog.ordered(unite(active, wanted)) if self.window.forward_seen else wanted

    def _target_for_step(self, wanted: RowsByName) -> RowsByName:
        active, shards, received = self.state.active, self.state.shards, self.window.received
        thawed = subtract(wanted, active)
        if not received and all(shards[name].param.grad is None for name in thawed):
            return wanted
        self._refuse_thaw(thawed)
        # As in PyTorch, what is frozen is stepped only if it has a gradient.
        return {name: rows for name, rows in active.items() if name in wanted or shards[name].id in received}

    def _refuse_thaw(self, thawed: RowsByName) -> None:
        if thawed:
            raise SwitchError(
                f"requires_grad was turned on for {self.planner.catalog.describe(thawed)}, which the optimizer did not "
                "have when this accumulation window opened, so the gradient would be incomplete. Turn it off until "
                "after step(). If you call submodules and not the model, call refresh_trainable() after changing flags"
            )

    def _require_auto_refresh(self, event: str) -> None:
        if not self.config.auto_refresh:
            raise SwitchError(
                f"{event}, and auto_refresh is off; call engine.optimizer.refresh_trainable() between steps, "
                "or undo the change"
            )

    # Plan, agree, apply

    def _plan_explicit(
        self, target: RowsByName, on_freeze: OnFreeze | None = None, group_of: GroupOf | None = None
    ) -> Plan:
        plan = self._plan(target, on_freeze, group_of)
        if plan:
            self.require_closed(f"switch {self._describe_difference(target)}")
        return plan

    def _plan(self, target: RowsByName, on_freeze: OnFreeze | None = None, group_of: GroupOf | None = None) -> Plan:
        on_freeze = self.config.on_freeze if on_freeze is None else check_on_freeze(on_freeze)
        if target and target == self.state.active:
            return Plan(target)
        return self.planner.plan(target, self.state.active, self.state.store.frozen_rows(), on_freeze, group_of)

    def _agree(self, operation: str, propose: Callable[[], _Proposal], explicit: bool = True) -> _Proposal:
        """Changes to the model come first, in a round of their own: a proposal is made in the model's new names."""

        def prepare() -> Edits | _Proposal:
            if not self.structure.changed():
                return propose()
            edits = self.structure.edits()
            if not explicit:
                self._require_auto_refresh(f"the model changed at {edits}")
            self.require_closed(f"take in the change to the model at {edits}")
            return edits

        def facts(prepared: Edits | _Proposal) -> Facts:
            if isinstance(prepared, Edits):
                return prepared.facts()
            return {**prepared.plan.facts(self.planner.catalog), **prepared.facts}

        while isinstance(prepared := agree(self.group, operation, prepare, facts), Edits):
            self._take_in(prepared)
        return prepared

    def _apply(self, plan: Plan, step: int | None = None) -> Change:
        step = self._engine.global_steps if step is None else step
        if self.scheduler:
            self.reached |= self.scheduler.reach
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
        self.reached.update(plan.joining)
        if self.scheduler:
            self.scheduler.report(self._engine, step, seconds)
        self.advisor.after_switch(plan, self.planner.catalog, lost, scheduled=self.scheduler is not None)
        return plan.change(self.planner.catalog)

    def _describe_difference(self, target: RowsByName) -> str:
        catalog, active = self.planner.catalog, self.state.active
        return name_some(catalog.labels(subtract(target, active)) + catalog.labels(subtract(active, target)))

    # Changes to the model

    @torch.inference_mode(False)
    def _take_in(self, edits: Edits) -> None:
        self.state.remove(edits.removed)
        self.structure.take_in(edits)
        self.rebind()
        self.state.activate(self.state.active)
        self.reached.update(edits.added)
        if self.scheduler:
            self.scheduler.baseline |= {name: rows for name, rows in self.marks.read().items() if name in edits.added}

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
