"""Decides when in the training loop the selection source is asked for a switch."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..distributed.comparing import ToCompare
from ..model.backward_stop import BackwardStop
from ..model.changes import runs_on_stand_ins
from ..model.foreign_hooks import foreign_hooks
from ..runtime.passes import is_in_engine_backward
from ..selection import subtract
from ..switching.plan import check_trainable, parts_to_compare
from ..switching.sources import Proposal
from ..switching.switcher import Occasion

if TYPE_CHECKING:
    from .job import TrainingJob

_FORWARD, STEP, BACKWARD = "a forward pass", "step()", "backward()"


class AutoRefresh:
    """Makes the switches that nobody asks for by a call. It owns the hooks on the root module's forward.

    The job calls it around each step, and a save before it writes. Every call is made on every rank.
    """

    def __init__(self, job: TrainingJob) -> None:
        self._job, self._engine, self._window, self._switcher = job, job.engine, job.window, job.switcher
        model = job.engine.module
        self._backward_stop = BackwardStop(model)
        # The first hook comes before ZeRO's, so that ZeRO has not begun the pass when it switches or raises. A deep
        # copy of the model would follow a bound method into the engine, and it shares a function.
        self._hooks = [
            model.register_forward_pre_hook(lambda module, _: self._before_forward(module), prepend=True),
            model.register_forward_hook(lambda module, *_: self._after_forward(module)),
        ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._backward_stop.restore()

    def before_engine_backward(self) -> None:
        """The step's first forward with gradients may be yet to come, inside this backward, as in gradient caching."""
        if self._has_yet_to_read_flags() and not self._is_up_to_date(all_may_be_frozen=True):
            self._share_forward_seen(BACKWARD)
            self._follow(BACKWARD)

    def changed_flags(self) -> ToCompare:
        """Ranks that differ in these would reduce different gradients in the coming backward. It is local."""
        self._enforce_flags()  # a checkpointed layer must be recomputed with the flags of its forward
        flagged, active = self._job.index.flags.read(), self._job.state.active
        if flagged == active:
            return {}
        return parts_to_compare(subtract(active, flagged), "freeze") | parts_to_compare(
            subtract(flagged, active), "train"
        )

    def on_model_output(self) -> None:
        """Autograd has reached an output of the model. A plain ``loss.backward()`` is first seen here."""
        if is_in_engine_backward(self._engine):
            return
        if self._job.backend.forward_communicates:
            with self._job.coordinator.vote(BACKWARD) as vote:
                vote.must_match |= self.changed_flags()
        else:
            self._enforce_flags()
        self._job.passes.begin()
        torch.autograd.Variable._execution_engine.queue_callback(self._job.passes.end)
        if torch.autograd._is_checkpoint_valid():  # otherwise it is torch.autograd.grad, which adds nothing
            self._window.begin_backward()
            self._job.routing.keep()
            torch.autograd.Variable._execution_engine.queue_callback(self._window.end_backward)

    def before_save(self) -> None:
        """A save switches only if a failure has left nothing training. It records flags that are waiting."""
        if self._job.state.active:
            self._switcher.follow_model()
            self._enforce_flags()
        else:
            self._follow("save_checkpoint")

    def is_ready_for_step(self) -> bool:
        """If this local answer is yes on every rank, ``before_step`` would find nothing to do."""
        return self._window.forward_seen and self._is_up_to_date(all_may_be_frozen=False)

    def before_step(self) -> bool:
        """Asks once more, for scripts that bypass the root module. Returns whether there is anything to update."""
        self._follow(STEP)
        return self._window.is_open or bool(self._switcher.source.wanted(self._engine.global_steps))

    def after_step(self) -> None:
        job, advisor = self._job, self._job.reporter.advisor
        without_gradient = [tensor for tensor in job.state.active if tensor.param not in self._window.received]
        bypasses_root = not self._window.forward_seen
        self._window.close()
        advisor.after_step(without_gradient)
        groups = job.state.optimizer.param_groups
        decayed = (tensor for tensor in job.state.active if groups[job.index.groups[tensor]].get("weight_decay"))
        advisor.on_foreign_hooks([tensor.name for tensor in decayed if foreign_hooks(tensor.param)])
        if self._switcher.source.is_schedule and bypasses_root:  # no forward will make the next switch
            self._follow(STEP, steps_ahead=1)

    @torch.compiler.disable
    def _before_forward(self, module: nn.Module) -> None:
        job = self._job
        if module is not self._engine.module or runs_on_stand_ins():
            return
        if _is_inside_backward():
            if torch.is_grad_enabled() and not self._window.forward_seen:  # so it is no recomputation
                if self._has_yet_to_read_flags() and not is_in_engine_backward(self._engine):
                    self._follow_before_forward()
                self._backward_stop.update(job.index.modules)
            return
        if torch.is_grad_enabled():
            self._window.before_gradients()
            self._follow_before_forward()
            self._backward_stop.update(job.index.modules)
            self._window.note_forward()
        # ZeRO-3 cannot run a model with parameters that it does not know, so only those cannot wait.
        elif job.backend.forward_communicates and job.config.auto_refresh and job.index.model_changed():
            self._switcher.follow_model()
        job.passes.begin()

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module) -> None:
        if module is self._engine.module and not _is_inside_backward():
            self._job.passes.end()

    def _has_yet_to_read_flags(self) -> bool:
        """A schedule needs no forward, since ``after_step`` has made its switch."""
        return not (self._window.forward_seen or self._window.is_open or self._switcher.source.is_schedule)

    def _is_up_to_date(self, all_may_be_frozen: bool) -> bool:
        """Whether this rank sees nothing to follow. If it alone sees something, the other ranks' next vote raises."""
        job = self._job
        try:
            job.condition.require_sound()
            if job.index.model_changed() or job.index.group_changes():
                return False
            check_trainable(job.state.rule, job.state.active)
            wanted = self._switcher.source.wanted(self._engine.global_steps)
        except Exception:  # it is raised again inside the vote
            return False
        return wanted == job.state.active if wanted or self._switcher.source.is_schedule else all_may_be_frozen

    def _follow_before_forward(self) -> None:
        if not self._job.backend.forward_communicates and self._is_up_to_date(all_may_be_frozen=True):
            self._enforce_flags()
            return
        self._share_forward_seen("a forward pass after a change to the flags, the model or the param groups")
        self._follow(_FORWARD)

    def _follow(self, operation: str, steps_ahead: int = 0) -> None:
        step, at_step = self._engine.global_steps + steps_ahead, operation == STEP

        def propose() -> Proposal:
            proposal = self._switcher.source.propose(self._job.state.active, self._window, step, at_step)
            return replace(
                proposal, to_compare={**proposal.to_compare, **(self._window.to_compare() if at_step else {})}
            )

        self._switcher.switch(
            operation, propose, Occasion.FORWARD if operation == _FORWARD else Occasion.ELSEWHERE_IN_LOOP, step
        )

    def _share_forward_seen(self, operation: str) -> None:
        """Below stage 3 a rank may have made a forward alone, and the plan depends on that."""
        if not self._job.backend.forward_communicates:
            with self._job.coordinator.vote(operation) as vote:
                self._job.condition.require_sound()
                vote.forward_seen = self._window.forward_seen
            self._window.note_forward_of_any_rank(vote.forward_seen)

    def _enforce_flags(self) -> None:
        self._switcher.source.enforce(self._job.state.active)


def _is_inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
