"""The one sequence that applies a switch, and the way back if that fails on any rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from deepspeed.accelerator import get_accelerator

from .. import ops
from ..compat import current_device
from ..errors import DeepSpeedExtError, OutOfMemoryError, SwitchError, SwitchOutOfMemoryError
from ..model.index import ModelIndex
from ..runtime.context import Runtime
from ..selection import Selected, describe, intersect, subtract, unite
from .plan import Plan


class SwitchSequence:
    """Frees and allocates state once the ranks have agreed on a change. Call its methods on every rank."""

    def __init__(self, runtime: Runtime) -> None:
        self._backend, self._state, self._offloaded, self._window, self._coordinator, self._condition = runtime

    def prepare(self, *selections: Selected) -> None:
        """Do on this rank what can fail before the ranks agree on a change to these parts."""
        self._offloaded.reload()
        for selected in selections:
            self._state.store.rates.factors.check(selected)
        if not all(part.is_whole for selected in selections for part in selected.values()):
            prepare_kernels(self._state.memory.device)

    def apply(self, plan: Plan, index: ModelIndex, step: int, rounds: bool) -> None:
        """``step`` is the first that trains with the plan. ``rounds`` asks to round dropped masters stochastically.

        If it raises ``SwitchError``, the previous set trains again, or the message says what does.
        """
        state, previous = self._state, self._state.active
        parked = intersect(plan.resuming, state.store.parked_parts()) if plan.resuming else {}
        rounded = False

        def change() -> Selected:
            nonlocal rounded
            if rounds:
                state.store.follow_edits(state.by_shard(plan.dropped))
                rounded = True
                changed = state.round_stochastically(plan.dropped, step)
                self._coordinator.confirm()
                self._backend.publish_weights(changed)
            state.discard(plan.redivided)
            state.freeze(plan.leaving, plan.on_freeze)
            state.thaw(plan.resuming, plan.joining, plan.groups, late=step > 0)
            return plan.target

        def change_back() -> Selected:
            if rounded:
                state.undo_rounding(plan.dropped)
            if rounds:
                self._coordinator.confirm()
                self._backend.publish_weights(state.by_shard(plan.dropped))
            resumed = intersect(plan.resuming, state.store.active_parts())
            state.freeze(intersect(resumed, parked), "offload")
            state.freeze(subtract(resumed, parked), "keep")
            missing = subtract(previous, state.store.active_parts())
            state.thaw(subtract(missing, lost), lost, index.groups, late=step > 0)
            return previous

        try:
            self._run(change)
            return
        except DeepSpeedExtError as error:
            failure = error
        state.freeze(plan.joining, "drop")
        lost = index.catalog.ordered(subtract(previous, unite(state.store.active_parts(), state.store.frozen_parts())))
        try:
            self._run(change_back)
            outcome = "The trainable set is as it was before"
        except DeepSpeedExtError:
            self._freeze_everything(lost)
            outcome = "The previous set could not be allocated again either, so nothing trains until the next switch"
        if lost:
            outcome += f". The optimizer state of {describe(lost)} had already been dropped, and starts fresh"
        kind = SwitchOutOfMemoryError if isinstance(failure, OutOfMemoryError) else SwitchError
        raise kind(f"{failure}. {outcome}" if previous or self._condition.damage else str(failure)) from failure

    def replace(self, change: Callable[[], Selected]) -> None:
        """Applies a load, a resize or a change to the model. There is no way back from those."""
        try:
            self._run(change)
        except DeepSpeedExtError as error:
            self._condition.mark_damaged(f"replacing the optimizer's state failed ({error})")
            raise type(error)(f"{error}. Load a checkpoint before you train on") from error

    def rearrange(self, operation: str, change: Callable[[], None]) -> None:
        """Applies a change to the cohorts that leaves the trainable set and the slots as they are."""
        with self._changing_cohorts(operation):
            get_accelerator().synchronize()
            if self._state.host_gradients:
                self._state.host_gradients.forget_layout()
            change()

    def park_what_has_rested(self) -> None:
        """Call it after each step. State that the host has no room for stays on the device."""
        if due := self._state.store.count_rest():
            with suppress(OutOfMemoryError):
                self.rearrange("parking frozen state", lambda: self._state.store.park(due))

    @torch.inference_mode(False)
    def free_everything(self) -> None:
        """Frees all state without communicating, since an engine may be destroyed on one rank alone."""
        self._backend.suspend()
        self._offloaded.free()
        self._state.free_gradients(keep_slots=False)
        self._state.discard(self._state.shards)
        self._backend.reduce_into(self._state.slots)
        self._state.memory.trim()

    def _run(self, change_cohorts: Callable[[], Selected]) -> None:
        """``change_cohorts`` frees what leaves, allocates what joins, and returns the new set."""
        with self._changing_cohorts("the switch"):
            self._backend.suspend()
            # Inside a window a switch can only freeze, and what stays keeps its gradient.
            self._state.free_gradients(keep_slots=self._window.is_open)
            self._state.activate(change_cohorts())
            self._coordinator.reserve(
                len(self._state.shards) + 1
            )  # for a step's norms, and one number of the backend's
            self._backend.reduce_into(self._state.slots)
            self._coordinator.confirm()

    @contextmanager
    def _changing_cohorts(self, operation: str) -> Iterator[None]:
        with torch.inference_mode(False):
            try:
                with self._coordinator.together(operation):
                    yield
                # Merging only saves time, so it is given up if there is no room for it.
                with suppress(OutOfMemoryError), self._coordinator.together(operation):
                    self._state.store.merge_fragments()
            finally:
                # The reduce and all-gather streams do not wait for the one that filled the new buffers.
                get_accelerator().synchronize()
                self._state.memory.trim()

    def _freeze_everything(self, lost: Selected) -> None:
        """The last resort. It allocates nothing, so the ranks end alike however little memory there is."""
        state = self._state
        state.freeze(lost, "drop")
        state.keep_everything()
        self._backend.reduce_into(state.slots)
        state.memory.trim()
        if self._window.is_open:
            self._condition.mark_damaged(
                "a switch inside an accumulation window ran out of memory and lost its gradients"
            )
            self._window.discard()


def prepare_kernels(state_device: torch.device | None) -> None:
    """A build takes minutes, so it must not hold up a collective. Under offload, parts need the host's kernels too."""
    for device in filter(None, (state_device, current_device())):
        ops.prepare(device)
