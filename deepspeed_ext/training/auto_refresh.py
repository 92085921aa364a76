"""Follows the flags, or a schedule, from inside the training loop, by the rules for accumulation windows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from ..compat import Engine
from ..distributed.comparing import ToCompare
from ..errors import SwitchError
from ..model.backward_stop import BackwardStop
from ..model.changes import runs_on_stand_ins
from ..model.foreign_hooks import foreign_hooks
from ..runtime.backend import Backend
from ..runtime.coordinator import Coordinator
from ..runtime.passes import Passes, is_in_engine_backward
from ..runtime.window import GradientWindow
from ..selection import RowsByName, subtract, unite
from ..state.trainable_state import TrainableState
from ..switching.advice import Advisor
from ..switching.plan import Plan, rows_to_compare
from ..switching.switcher import Choice, Proposal, Switcher

_FORWARD, STEP = "a forward pass", "step()"
BACKWARD = "backward()"


class AutoRefresh:
    """Makes the switches that nobody asks for by a call. It owns the hooks on the root module's forward.

    The optimizer calls it around each step, and a save before it writes. Every call is made on every rank.
    """

    def __init__(
        self,
        engine: Engine,
        backend: Backend,
        switcher: Switcher,
        state: TrainableState,
        window: GradientWindow,
        coordinator: Coordinator,
        passes: Passes,
        advisor: Advisor,
    ) -> None:
        self._engine = engine
        self._backend = backend
        self._switcher = switcher
        self._state = state
        self._window = window
        self._coordinator = coordinator
        self._passes = passes
        self._advisor = advisor
        self._backward_stop = BackwardStop(engine.module)
        # It is the first of all hooks, so that ZeRO has not begun the pass when this one switches or raises. A deep
        # copy of the model would follow a bound method into the engine, and it shares a function.
        self._hooks = [
            engine.module.register_forward_pre_hook(lambda module, _: self._before_forward(module), prepend=True),
            engine.module.register_forward_hook(lambda module, *_: self._after_forward(module)),
        ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._backward_stop.restore()

    def before_engine_backward(self) -> None:
        """The step's first forward with gradients may be yet to come, inside this backward, as in gradient caching."""
        if self._has_yet_to_read_flags() and not self._switcher.is_up_to_date(all_may_be_frozen=True):
            self._share_forward_seen(BACKWARD)
            self._follow_flags(BACKWARD, self._target_for_forward)

    def changed_flags(self) -> ToCompare:
        """Ranks that differ in these would reduce different gradients in the coming backward. It is local."""
        # A checkpointed layer must be recomputed with the flags of its forward.
        self._switcher.restore_scheduled_flags()
        flagged, active, catalog = self._switcher.flagged(), self._state.active, self._switcher.catalog
        if flagged == active:
            return {}
        return {
            **rows_to_compare(catalog, subtract(active, flagged), "freeze"),
            **rows_to_compare(catalog, subtract(flagged, active), "train"),
        }

    def on_model_output(self) -> None:
        """Autograd has reached an output of the model. A plain ``loss.backward()`` is first seen here."""
        if is_in_engine_backward(self._engine):
            return
        if self._backend.forward_communicates:
            with self._coordinator.vote(BACKWARD) as vote:
                vote.must_match |= self.changed_flags()
        else:
            self._switcher.restore_scheduled_flags()
        self._passes.begin()
        torch.autograd.Variable._execution_engine.queue_callback(self._passes.end)
        if torch.autograd._is_checkpoint_valid():  # otherwise it is torch.autograd.grad, which adds nothing
            self._window.begin_backward()
            torch.autograd.Variable._execution_engine.queue_callback(self._window.end_backward)

    def before_save(self) -> None:
        """A save switches only if a failure has left nothing training. It records flags that are waiting."""
        if self._state.active:
            self._switcher.follow_model()
            self._switcher.restore_scheduled_flags()
        elif self._switcher.has_schedule:
            self._follow_schedule("save_checkpoint", self._engine.global_steps)
        else:
            self._follow_flags("save_checkpoint", self._target_for_forward)

    def is_ready_for_step(self) -> bool:
        """If this local answer is yes on every rank, ``before_step`` would find nothing to do."""
        return self._window.forward_seen and self._switcher.is_up_to_date(all_may_be_frozen=False)

    def before_step(self) -> bool:
        """Check once more, for callers that bypass the root module. Returns whether there is anything to update."""
        if self._switcher.has_schedule:
            self._follow_schedule(STEP, self._engine.global_steps)
            return True
        return bool(self._follow_flags(STEP, self._target_for_step) or self._window.is_open)

    def after_step(self) -> None:
        without_gradient = [name for name in self._state.active if not self._has_gradient(name)]
        bypasses_root = not self._window.forward_seen
        self._window.close()
        self._advisor.after_step(without_gradient)
        self._advisor.on_foreign_hooks(self._hooked_under_decay())
        if self._switcher.has_schedule and bypasses_root:  # no forward will make the next switch
            self._follow_schedule(STEP, self._engine.global_steps + 1)

    @torch.compiler.disable
    def _before_forward(self, module: nn.Module) -> None:
        if module is not self._engine.module or runs_on_stand_ins():
            return
        switcher = self._switcher
        if _is_inside_backward():
            if torch.is_grad_enabled() and not self._window.forward_seen:  # so it is no recomputation
                if self._has_yet_to_read_flags() and not is_in_engine_backward(self._engine):
                    self._follow_before_forward()
                self._backward_stop.update(switcher.modules)
            return
        if torch.is_grad_enabled():
            self._window.before_gradients()
            self._follow_before_forward()
            self._backward_stop.update(switcher.modules)
            self._window.note_forward()
        # ZeRO-3 cannot run a model with parameters that it does not know, so only those cannot wait.
        elif self._backend.forward_communicates and switcher.model_needs_following():
            switcher.follow_model()
        self._passes.begin()

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module) -> None:
        if module is self._engine.module and not _is_inside_backward():
            self._passes.end()

    def _has_yet_to_read_flags(self) -> bool:
        """A schedule needs no forward, since ``after_step`` has made its switch."""
        return not (self._window.forward_seen or self._window.is_open or self._switcher.has_schedule)

    def _follow_before_forward(self) -> None:
        switcher = self._switcher
        if not self._backend.forward_communicates and switcher.is_up_to_date(all_may_be_frozen=True):
            switcher.restore_scheduled_flags()
            return
        self._share_forward_seen("a forward pass after a change to the flags, the model or the param groups")
        if switcher.has_schedule:
            self._follow_schedule(_FORWARD, self._engine.global_steps)
        else:
            self._follow_flags(_FORWARD, self._target_for_forward)

    def _follow_schedule(self, operation: str, step: int) -> None:
        switcher = self._switcher

        def propose() -> Proposal:
            wanted = switcher.scheduled(step)
            if self._window.is_open and self._window.forward_seen:  # as after a load inside a window
                wanted = self._state.active
            if self._window.is_open and wanted != self._state.active:
                raise SwitchError(
                    f"the schedule switches at step {step}, but gradients came before any forward of the root module. "
                    "If you call submodules and not the model, call refresh_trainable() before each step's first call"
                )
            return Proposal(switcher.plan(wanted), Choice(wanted))

        plan = self._agree_on(operation, propose).plan
        switcher.restore_scheduled_flags(plan.target)
        switcher.apply(plan, step)

    def _agree_on(self, operation: str, propose: Callable[[], Proposal]) -> Proposal:
        def with_window() -> Proposal:
            proposal = propose()
            return replace(proposal, to_compare={**proposal.to_compare, **self._window.to_compare()})

        proposer = with_window if operation == STEP else propose
        return self._switcher.agree_on(operation, proposer, explicit=False, before_forward=operation == _FORWARD)

    def _share_forward_seen(self, operation: str) -> None:
        """Below stage 3 a rank may have made a forward alone, and the plan depends on it."""
        if not self._backend.forward_communicates:
            with self._coordinator.vote(operation) as vote:
                self._switcher.require_sound()
                vote.forward_seen = self._window.forward_seen
            self._window.note_forward_of_any_rank(vote.forward_seen)

    def _follow_flags(self, operation: str, target_for: Callable[[RowsByName], RowsByName]) -> RowsByName:
        switcher = self._switcher

        def propose() -> Proposal:
            wanted, active = switcher.flagged(), self._state.active
            if wanted == active:
                return Proposal(Plan(active), Choice(wanted))
            # A freeze that has to wait is not in the plan, yet it already changes this rank's backward.
            frozen = rows_to_compare(switcher.catalog, subtract(active, wanted), "freeze")
            # With everything frozen the model only passes gradients on, like a discriminator in the generator's step.
            if not wanted:
                return Proposal(Plan(active), Choice(wanted), frozen)
            switcher.require_auto_refresh(f"requires_grad changed on {switcher.describe_difference(wanted)}")
            return Proposal(switcher.plan_for_flags(target_for(wanted)), Choice(wanted), frozen)

        proposal = self._agree_on(operation, propose)
        switcher.apply(proposal.plan)
        return proposal.wanted.selected

    def _target_for_forward(self, wanted: RowsByName) -> RowsByName:
        active = self._state.active
        if self._window.is_open:
            self._refuse_thaw(subtract(wanted, active))
            return active
        # An earlier forward may still send a gradient to what is frozen now, so that freeze waits as well.
        return self._switcher.catalog.ordered(unite(active, wanted)) if self._window.forward_seen else wanted

    def _target_for_step(self, wanted: RowsByName) -> RowsByName:
        active = self._state.active
        thawed = subtract(wanted, active)
        if not self._window.is_open and all(self._state.shards[name].param.grad is None for name in thawed):
            return wanted
        self._refuse_thaw(thawed)
        # As in PyTorch, what is frozen is stepped only if it has a gradient.
        return {name: rows for name, rows in active.items() if name in wanted or self._has_gradient(name)}

    def _hooked_under_decay(self) -> list[str]:
        state, groups = self._state, self._switcher.groups
        decayed = (name for name in state.active if state.optimizer.param_groups[groups[name]].get("weight_decay"))
        return [name for name in decayed if foreign_hooks(state.shards[name].param)]

    def _has_gradient(self, name: str) -> bool:
        return self._state.shards[name].param in self._window.received

    def _refuse_thaw(self, thawed: RowsByName) -> None:
        if thawed:
            raise SwitchError(
                f"requires_grad was turned on for {self._switcher.catalog.describe(thawed)}, which the optimizer did "
                "not have when this accumulation window opened, so the gradient would be incomplete. Turn it off until "
                "after step(). If you call submodules and not the model, call refresh_trainable() after changing flags"
            )


def _is_inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
