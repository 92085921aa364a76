"""Every switch is plan, agree, apply."""

from __future__ import annotations

import time
from collections.abc import Callable
from enum import Enum, auto

from ..compat import Engine
from ..model.changes import ModelChanges
from ..model.param_groups import GroupChanges
from ..runtime.context import Runtime
from ..selection import Selected, subtract
from .plan import Plan, check_trainable, describe_difference, make_plan, refuse_empty
from .replacement import NewState, StateReplacement
from .reporter import Reporter
from .sequence import SwitchSequence, prepare_kernels
from .sources import Proposal, require_auto_refresh
from .startup import Startup


class Occasion(Enum):
    CALL = auto()
    """The script has asked for the switch, which is refused inside a window."""
    FORWARD = auto()
    ELSEWHERE_IN_LOOP = auto()


class Switcher:
    """Owns the selection source, and is the only way to another trainable set. Call its methods on every rank."""

    def __init__(
        self, engine: Engine, runtime: Runtime, sequence: SwitchSequence, reporter: Reporter, startup: Startup
    ) -> None:
        self._engine, self._sequence, self._reporter = engine, sequence, reporter
        self._backend, self._state, _, self._window, self._coordinator, self._condition = runtime
        self._config, self._index, self.source = startup.config, startup.index, startup.source
        self._replacement = StateReplacement(runtime, sequence, startup)

    def start(self, plan: Plan, note: str) -> None:
        """Applies the first plan, on which the ranks have agreed already."""
        if not plan:  # the backend must still learn that there are no slots
            self._sequence.replace(Selected)
        seconds = self._apply(plan, Proposal(source=self.source), step := self._engine.global_steps)
        self._reporter.note_placement(self._state.rule, plan.target)
        self._reporter.after_start(self.source.phase(step, plan.target), seconds, note)

    def switch(
        self,
        operation: str,
        propose: Callable[[], Proposal],
        occasion: Occasion = Occasion.CALL,
        step: int | None = None,
    ) -> Plan:
        """``step`` is the first that trains with the new set, by default the present one."""
        self._condition.require_running()
        step = self._engine.global_steps if step is None else step
        plan, proposal = self._agree(operation, propose, occasion)
        seconds = self._apply(plan, proposal, step)
        if plan:
            self._reporter.after_switch(step, self.source.phase(step, plan.target), seconds)
        return plan

    def follow_model(self) -> None:
        """Registers the modules, parameters and param groups that were added or removed, and switches nothing."""
        if not self._condition.stopped:
            self._agree("registering new parameters", None, Occasion.CALL)

    def replace_state(self, new: NewState) -> None:
        self._replacement.replace(new, self.source, late=self._engine.global_steps > 0)

    def _agree(
        self, operation: str, propose: Callable[[], Proposal] | None, occasion: Occasion
    ) -> tuple[Plan, Proposal]:
        """Changes to the model and the groups come first, in votes of their own, since a proposal builds on them."""
        while True:
            plan, proposal = Plan(self._state.active), Proposal()
            with self._coordinator.vote(operation) as vote:
                if changes := self._changes(occasion):
                    self._sequence.prepare()
                    vote.must_match |= changes.to_compare()
                elif propose:
                    self._condition.require_sound()
                    plan = self._plan(proposal := propose(), occasion)
                    so_far = {} if occasion is Occasion.CALL else self._backend.describe_passes()
                    vote.must_match = {**proposal.to_compare, **plan.to_compare(), **so_far}
                vote.forward_seen = self._window.forward_seen
                vote.stale_weights = occasion is Occasion.FORWARD and self._backend.has_stale_weights()
            if not changes:
                break
            self._replacement.follow(changes, self.source, late=self._engine.global_steps > 0)
            if isinstance(changes, GroupChanges):
                self._reporter.advisor.on_added_groups(self._engine.lr_scheduler, changes.count)
        self._window.note_forward_of_any_rank(vote.forward_seen)
        if occasion is Occasion.FORWARD and not vote.stale_weights:
            self._backend.trust_weights()
        return plan, proposal

    def _changes(self, occasion: Occasion) -> ModelChanges | GroupChanges | None:
        if self._index.model_changed():
            changes = self._index.model_changes()
            if occasion is not Occasion.CALL:
                require_auto_refresh(self._config, f"the model changed at {changes}")
            self._window.require_closed(f"register the change to the model at {changes}")
            return changes
        # A failed load may have left the groups half restored, and the next load replaces them.
        return None if self._condition.damage else self._index.group_changes()

    def _plan(self, proposal: Proposal, occasion: Occasion) -> Plan:
        state, target, on_freeze = self._state, proposal.target, proposal.on_freeze or self._config.on_switch
        check_trainable(state.rule, state.active if target is None else target)  # a hook may have been added
        if target is not None and not (proposal.source and proposal.source.experts):
            refuse_empty(target, state.active)
        if target is None or target == state.active:
            return Plan(state.active)
        if on_freeze == "rest" and not self._has_trained():  # there is no state worth keeping
            on_freeze = "drop"
        with_state, redivided = state.store.frozen_parts(), state.store.in_the_way(target).keys()
        plan = make_plan(self._index, target, state.active, with_state, on_freeze, proposal.group_of, redivided)
        if self._has_trained():
            state.rule.check_restart([*plan.redivided, *(t for t, part in plan.joining.items() if not part.is_whole)])
            state.rule.check_mode([*plan.resuming, *subtract(plan.leaving, plan.dropped)])
        if occasion is Occasion.CALL:
            self._window.require_closed(f"switch {describe_difference(target, state.active)}")
        self._sequence.prepare(target, plan.leaving, plan.resuming, plan.joining)
        if self._loses_bits(plan) and self._config.drop_rounding == "stochastic":
            prepare_kernels(state.memory.device)
        return plan

    def _apply(self, plan: Plan, proposal: Proposal, step: int) -> float:
        """Returns the seconds that it took. If it fails, the source and the flags are as they were."""
        began, state = time.perf_counter(), self._state
        rounds = self._loses_bits(plan)
        stochastic = self._config.drop_rounding == "stochastic"
        rounded_away = state.likely_rounded_away(plan.dropped) if rounds and not stochastic else []
        if plan.redivided and self._has_trained():
            self._reporter.advisor.before_redividing(plan, state.active, state.store.frozen_parts())
        if plan:
            self._sequence.apply(plan, self._index, step, rounds=rounds and stochastic)
        if proposal.source:
            self.source = proposal.source.take_over(plan.target)
        if proposal.then:
            proposal.then()
        seconds = time.perf_counter() - began
        if plan:
            self._index.record_switch(plan.target, plan.groups)
            self._reporter.advisor.after_switch(plan, rounded_away, self.source.is_schedule)
        return seconds

    def _loses_bits(self, plan: Plan) -> bool:
        return self._state.would_lose_bits(plan.dropped) and self._has_trained()

    def _has_trained(self) -> bool:
        return self._engine.global_steps > 0 or any(cohort.steps for cohort in self._state.store.cohorts)
