"""When the trainable set may change, and to what. Every switch is plan, agree, apply."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ..config import ExtConfig, OnFreeze, check_on_freeze
from ..errors import SwitchError, name_some
from ..selection import RowsByName, subtract, unite
from .advice import Advisor
from .consensus import Facts, agree
from .marks import Marks
from .plan import Change, GroupOf, Plan, Planner, row_facts
from .state import TrainableState
from .stock import Stock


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


class Switcher:
    def __init__(self, zero: Stock, config: ExtConfig, planner: Planner, marks: Marks) -> None:
        self.config = config
        self.planner = planner
        self.marks = marks
        self.group = zero.dp_process_group
        self.state = TrainableState(zero, planner)
        self.window = Window()
        self.advisor = Advisor()
        self.reached: set[str] = set()
        """Tensors that are not, or may not stay, the base model's: those that have ever been trainable."""

    def refresh(self, on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Change:
        plan = self._agree("refresh_trainable", lambda: self._plan_explicit(self.marks.read(), on_freeze, group_of))
        return self.apply(plan)

    def select(self, choose: Callable[[], Choice], on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Change:
        def prepare() -> tuple[Choice, Plan]:
            choice = choose()
            target = choice.selected
            if choice.scope is not None:
                others = {name: rows for name, rows in self.marks.read().items() if name not in choice.scope}
                target = self.planner.catalog.ordered(target | others)
            return choice, self._plan_explicit(target, on_freeze, group_of)

        choice, plan = agree(self.group, "set_trainable", prepare, lambda both: both[1].facts(self.planner.catalog))
        self.marks.write(choice.selected, only=choice.scope)
        return self.apply(plan)

    def reset(self, choose: Callable[[], Choice]) -> None:
        def prepare() -> RowsByName:
            selected = choose().selected
            self.require_closed(f"reset the optimizer state of {self.planner.catalog.describe(selected)}")
            self.planner.check_rows(selected)
            return selected

        catalog = self.planner.catalog
        self.state.reset(agree(self.group, "reset_optimizer_state", prepare, lambda s: row_facts(catalog, s, "reset")))

    def before_forward(self) -> None:
        """Follow the flags before a gradient-enabled forward."""
        self._follow_flags("a forward pass", self._target_for_forward)
        self.window.forward_seen = True

    def before_save(self) -> None:
        """Follow flags that a callback has just flipped, so that a checkpoint holds the set that trains next."""
        self._follow_flags("save_checkpoint", self._target_for_forward)

    def before_step(self) -> bool:
        """Check the flags once more. Returns whether there is anything to update."""
        wanted = self._follow_flags("step()", self._target_for_step)
        return bool(wanted or self.window.received)

    def after_step(self) -> None:
        received, shards = self.window.received, self.state.shards
        self.window = Window()
        self.advisor.after_step(name for name in self.state.active if shards[name].id not in received)

    def apply(self, plan: Plan) -> Change:
        if not plan:
            return Change()
        self.state.apply(plan, keep_gradients=bool(self.window.received))
        self.planner.groups.update(plan.groups)
        self.reached.update(plan.joining)
        self.advisor.after_switch(plan, self.planner.catalog)
        return plan.change(self.planner.catalog)

    def require_closed(self, action: str) -> None:
        if self.window.received:
            raise SwitchError(
                f"cannot {action} in the middle of an accumulation window: gradients are waiting for step(). "
                "Do it after the step, or discard them first with engine.optimizer.zero_grad()"
            )

    def _follow_flags(self, operation: str, target_for: Callable[[RowsByName], RowsByName]) -> RowsByName:
        catalog, active = self.planner.catalog, self.state.active

        def prepare() -> tuple[RowsByName, Plan]:
            wanted = self.marks.read()
            # With everything frozen the model only passes gradients on, like a discriminator in the generator's step.
            if not wanted or wanted == active:
                return wanted, Plan(active)
            if not self.config.auto_refresh:
                raise SwitchError(
                    f"requires_grad changed on {self._describe_difference(wanted)}, and auto_refresh is off; "
                    "call engine.optimizer.refresh_trainable() between steps, or put the flags back"
                )
            return wanted, self._plan(target_for(wanted), None, None)

        def facts(prepared: tuple[RowsByName, Plan]) -> Facts:
            # A freeze that has to wait is not in the plan, yet it already changes this rank's backward.
            wanted, plan = prepared
            waiting = {} if wanted == active else row_facts(catalog, subtract(active, wanted), "freeze")
            return {**plan.facts(catalog), **waiting}

        wanted, plan = agree(self.group, operation, prepare, facts)
        self.apply(plan)
        return wanted

    def _target_for_forward(self, wanted: RowsByName) -> RowsByName:
        active = self.state.active
        if self.window.received:
            self._refuse_thaw(subtract(wanted, active))
            return active
        # An earlier forward may still send a gradient to what is frozen now, so that freeze waits as well.
        return self.planner.catalog.ordered(unite(active, wanted)) if self.window.forward_seen else wanted

    def _target_for_step(self, wanted: RowsByName) -> RowsByName:
        active, shards = self.state.active, self.state.shards
        thawed = subtract(wanted, active)
        if not self.window.received and all(shards[name].param.grad is None for name in thawed):
            return wanted
        self._refuse_thaw(thawed)
        # As in PyTorch, what is frozen is stepped only if it has a gradient.
        return {
            name: rows for name, rows in active.items() if name in wanted or shards[name].id in self.window.received
        }

    def _refuse_thaw(self, thawed: RowsByName) -> None:
        if thawed:
            raise SwitchError(
                f"requires_grad was turned on for {self.planner.catalog.describe(thawed)}, which the optimizer did not "
                "have when this accumulation window opened, so the gradient would be incomplete. Turn it off until "
                "after step(). If you call submodules and not the model, call refresh_trainable() after changing flags"
            )

    def _plan_explicit(self, target: RowsByName, on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Plan:
        plan = self._plan(target, on_freeze, group_of)
        if plan:
            self.require_closed(f"switch {self._describe_difference(target)}")
        return plan

    def _plan(self, target: RowsByName, on_freeze: OnFreeze | None, group_of: GroupOf | None) -> Plan:
        on_freeze = self.config.on_freeze if on_freeze is None else check_on_freeze(on_freeze)
        if target == self.state.active:
            return Plan(target)
        return self.planner.plan(target, self.state.active, self.state.store.frozen_rows(), on_freeze, group_of)

    def _agree(self, operation: str, prepare: Callable[[], Plan]) -> Plan:
        return agree(self.group, operation, prepare, lambda plan: plan.facts(self.planner.catalog))

    def _describe_difference(self, target: RowsByName) -> str:
        catalog, active = self.planner.catalog, self.state.active
        return name_some(catalog.labels(subtract(target, active)) + catalog.labels(subtract(active, target)))
