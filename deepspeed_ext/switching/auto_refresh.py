"""The training loop's side: following the flags, or a schedule, by the rules for accumulation windows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..errors import SwitchError
from ..selection import RowsByName, subtract, unite
from .backward_stop import BackwardStop
from .plan import Plan, row_facts
from .switcher import Choice, Proposal, Switcher, Window


class Follower:
    def __init__(self, engine: Any, switcher: Switcher) -> None:
        self._engine = engine
        self._switcher = switcher
        self.backward_stop = BackwardStop(switcher.planner.model)

    def before_forward(self) -> None:
        switcher = self._switcher
        if not torch.is_grad_enabled():
            # ZeRO cannot run a model with parameters that it does not know, so only those cannot wait.
            if switcher.config.auto_refresh and switcher.structure.changed():
                switcher.take_in()
            return
        if switcher.scheduler:
            self._follow_schedule("a forward pass", self._engine.global_steps)
        else:
            self._follow_flags("a forward pass", self._target_for_forward)
        self.backward_stop.update(switcher.structure.modules)
        switcher.window.forward_seen = True

    def before_save(self) -> None:
        """Follow flags that a callback has just flipped, so that a checkpoint holds the set that trains next."""
        switcher = self._switcher
        if switcher.scheduler:
            switcher.take_in()
            switcher.restore_scheduled_flags()
        else:
            self._follow_flags("save_checkpoint", self._target_for_forward)

    def before_step(self) -> bool:
        """Check once more, for callers that bypass the root module. Returns whether there is anything to update."""
        switcher = self._switcher
        if switcher.scheduler:
            self._follow_schedule("step()", self._engine.global_steps)
            return True
        return bool(self._follow_flags("step()", self._target_for_step) or switcher.window.received)

    def after_step(self) -> None:
        switcher = self._switcher
        window, switcher.window, shards = switcher.window, Window(), switcher.state.shards
        switcher.advisor.after_step(name for name in switcher.state.active if shards[name].id not in window.received)
        if switcher.scheduler and not window.forward_seen:
            # This caller bypasses the root module, so no forward will make the next switch.
            self._follow_schedule("step()", self._engine.global_steps + 1)

    def _follow_schedule(self, operation: str, step: int) -> None:
        switcher = self._switcher

        def propose() -> Proposal:
            wanted = switcher.scheduled(step)
            if switcher.window.received and wanted != switcher.state.active:
                raise SwitchError(
                    f"the schedule switches at step {step}, but gradients came before any forward of the root module. "
                    "If you call submodules and not the model, call refresh_trainable() before each step's first call"
                )
            return Proposal(switcher.plan(wanted), Choice(wanted))

        plan = switcher.agree_on(operation, propose, explicit=False).plan
        switcher.restore_scheduled_flags(plan.target)
        switcher.apply(plan, step)

    def _follow_flags(self, operation: str, target_for: Callable[[RowsByName], RowsByName]) -> RowsByName:
        switcher = self._switcher

        def propose() -> Proposal:
            wanted, active = switcher.marks.read(), switcher.state.active
            if wanted == active:
                return Proposal(Plan(active), Choice(wanted))
            # A freeze that has to wait is not in the plan, yet it already changes this rank's backward.
            frozen = row_facts(switcher.planner.catalog, subtract(active, wanted), "freeze")
            # With everything frozen the model only passes gradients on, like a discriminator in the generator's step.
            if not wanted:
                return Proposal(Plan(active), Choice(wanted), frozen)
            switcher.require_auto_refresh(f"requires_grad changed on {switcher.describe_difference(wanted)}")
            return Proposal(switcher.plan(target_for(wanted)), Choice(wanted), frozen)

        proposal = switcher.agree_on(operation, propose, explicit=False)
        switcher.apply(proposal.plan)
        return proposal.wanted.selected

    def _target_for_forward(self, wanted: RowsByName) -> RowsByName:
        switcher = self._switcher
        active = switcher.state.active
        if switcher.window.received:
            self._refuse_thaw(subtract(wanted, active))
            return active
        # An earlier forward may still send a gradient to what is frozen now, so that freeze waits as well.
        return switcher.planner.catalog.ordered(unite(active, wanted)) if switcher.window.forward_seen else wanted

    def _target_for_step(self, wanted: RowsByName) -> RowsByName:
        switcher = self._switcher
        active, shards, received = switcher.state.active, switcher.state.shards, switcher.window.received
        thawed = subtract(wanted, active)
        if not received and all(shards[name].param.grad is None for name in thawed):
            return wanted
        self._refuse_thaw(thawed)
        # As in PyTorch, what is frozen is stepped only if it has a gradient.
        return {name: rows for name, rows in active.items() if name in wanted or shards[name].id in received}

    def _refuse_thaw(self, thawed: RowsByName) -> None:
        if thawed:
            names = self._switcher.planner.catalog.describe(thawed)
            raise SwitchError(
                f"requires_grad was turned on for {names}, which the optimizer did not "
                "have when this accumulation window opened, so the gradient would be incomplete. Turn it off until "
                "after step(). If you call submodules and not the model, call refresh_trainable() after changing flags"
            )
