"""Connects the ``experts`` schedule to the training loop: it says when tokens count, and adds up the ranks' counts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..distributed.collectives import sum_unsigned
from ..model.requires_grad import with_gradient_output
from ..model.token_counts import TokenCounts
from ..runtime.coordinator import Coordinator
from ..schedules import Experts
from ..state.trainable_state import TrainableState


class Routing:
    """Owns this rank's counts. A forward's tokens wait for the next backward, and an evaluation's are dropped."""

    def __init__(
        self, model: nn.Module, schedule: Callable[[], Experts | None], state: TrainableState, coordinator: Coordinator
    ) -> None:
        self._model, self._schedule_now, self._state, self._coordinator = model, schedule, state, coordinator
        self._schedule: Experts | None = None
        self._counts: TokenCounts | None = None
        self._hooks: list[RemovableHandle] = []
        self._was_in_eval_mode = False

    def follow_schedule(self) -> None:
        """Hooks the model for as long as a schedule wants counts. It is local, so the schedule must be bound."""
        schedule = self._schedule_now()
        schedule = schedule if schedule and schedule.is_counting else None
        if schedule is self._schedule:
            return
        before = self._counts
        self.stop()
        if schedule:
            self._schedule, self._counts = schedule, TokenCounts(self._model, schedule.layers, before)
            # Functions, which a deep copy of the model shares and does not follow into the engine.
            self._hooks = [
                self._model.register_forward_pre_hook(lambda module, _: self._before_forward(module)),
                self._model.register_forward_hook(lambda *call: self._after_forward(*call), always_call=True),
            ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._counts:
            self._counts.remove()
        self._schedule, self._counts, self._hooks = None, None, []

    def keep(self) -> None:
        """A backward has begun."""
        if self._counts:
            self._counts.keep()

    def add_up(self) -> None:
        """Gives the schedule all ranks' counts so far. Call it on every rank."""
        if self._counts and (schedule := self._schedule_now()):
            own = self._counts.take()
            sums = iter(sum_unsigned(self._coordinator.group, [count for layer in own for count in layer]))
            schedule.add_counts([[next(sums) for _ in layer] for layer in own])

    def after_step(self, applied: bool) -> None:
        """Call it on every rank."""
        if self._counts:
            self._counts.forget_pending()
        if (schedule := self._schedule_now()) and schedule.count_step(applied):
            self.add_up()
            schedule.choose()
        self.follow_schedule()

    @torch.compiler.disable
    def _before_forward(self, module: nn.Module) -> None:
        if self._counts and module is self._model:
            if self._was_in_eval_mode:  # with no backward since, that was an evaluation
                self._counts.forget_pending()
            self._was_in_eval_mode, self._counts.is_paused = not module.training, not torch.is_grad_enabled()

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module, _inputs: Any, output: Any) -> Any:
        if self._counts and module is self._model:
            self._counts.is_paused = False
            if not self._state.active:  # the script will call backward, which needs a graph
                return with_gradient_output(output)
        return None
