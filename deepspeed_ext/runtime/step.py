"""The optimizer step of every ZeRO stage: norm, overflow, clip, update, publish."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from .. import compat
from ..errors import DeepSpeedExtError, OutOfMemoryError
from ..schedules import PartOf
from ..selection import TensorInfo
from ..state.checksums import Comparison
from ..state.shard import Shard
from .context import Runtime


class OptimizerStep:
    """Owns the gradient norms of the last step, and sets the loss scale."""

    def __init__(self, runtime: Runtime) -> None:
        self._backend, self._state, self._offloaded, self._window, self._coordinator, self._condition = runtime
        self.count = 0
        """How many steps have completed, skipped ones too. It tells whether an error came before a step or after."""
        self.norms: dict[TensorInfo, float] = {}
        self.norms_of_parts: dict[PartOf, float] = {}
        self._edits = Comparison[Shard](set())

    def forget_norms(self) -> None:
        self.norms = {}

    def run(self, anything_trains: bool, watched: Sequence[PartOf]) -> bool:
        """Call it on every rank, once all gradients are reduced. Returns whether the weights were updated.

        ``watched`` are the parts of trainable tensors that are to have norms of their own.
        """
        backend, coordinator = self._backend, self._coordinator
        try:
            with (
                self._condition.damaged_until_done("an optimizer step was interrupted"),
                coordinator.together("step()"),
            ):
                # One reduction serves all cohorts.
                coordinator.reserve(count := len(self._state.active) + len(watched) + 1)
                *squared_norms, stale = coordinator.add_up(count, partial(self._measure, watched))
                scale, overflow = self._scale(squared_norms, watched)
                updates = anything_trains and not overflow
                backend.drop_copies(stale=bool(stale), trainable=updates)
                publish = self._update(scale) if updates else None
                coordinator.confirm()
                self._state.updater.wait_for_weights()  # after the vote, which has usually waited already
        except DeepSpeedExtError as error:
            self._condition.mark_damaged(f"an optimizer step failed ({error})")
            self._window.discard()
            advice = self._state.rule.memory_advice if isinstance(error, OutOfMemoryError) else None
            sentences = filter(None, [str(error), advice, "Load a checkpoint before you train on"])
            raise type(error)(". ".join(sentences)) from error
        self.count += 1
        if publish:
            publish()
        return updates

    def _measure(self, watched: Sequence[PartOf]) -> tuple[torch.Tensor, torch.Tensor]:
        self._offloaded.reload()
        stale = self._backend.begin_step()
        self._edits = self._state.store.find_edits()  # the wait for the norms brings this answer too
        return self._state.squared_norms(watched), torch.as_tensor(stale).view(1)

    def _scale(self, squared_norms: list[float], watched: Sequence[PartOf]) -> tuple[float, bool]:
        """Returns the factor that unscales and clips, and whether a gradient has overflowed, as its norm shows."""
        zero = self._backend.zero
        # The loss scale is read before it is updated, since these gradients were made with the old one.
        loss_scale = zero.loss_scale
        norms, count = [math.sqrt(square) / float(loss_scale) for square in squared_norms], len(self._state.active)
        self.norms = dict(zip(self._state.active, norms[:count], strict=True))
        self.norms_of_parts = dict(zip(watched, norms[count:], strict=True))
        scaled_norm = torch.tensor(sum(squared_norms[:count]), dtype=compat.norm_dtype(), device="cpu").sqrt()
        norm, overflow = scaled_norm / loss_scale, not scaled_norm.isfinite().item()
        compat.record_step(
            zero, overflow, math.inf if overflow else norm.to(compat.current_device(), non_blocking=True)
        )
        clipping = ((norm + 1e-6) / zero.clip_grad).clamp(min=1) if zero.clip_grad > 0 else 1
        return float(1 / (loss_scale * clipping)), overflow

    def _update(self, scale: float) -> Callable[[], None]:
        timer = self._backend.zero.timers(compat.STEP_TIMER)
        timer.start()
        try:
            self._state.updater.update(scale, self._edits)
        finally:
            timer.stop()
        return self._backend.prepare_publishing()
