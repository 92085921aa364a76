"""``engine.offload_states``: this rank's state leaves the device for a while, as when a trainer generates."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from enum import Enum

import torch
from deepspeed.accelerator import get_accelerator

from .memory import StateMemory
from .shard import Shard
from .trainable_state import TrainableState


class StateKind(Enum):
    """The values are DeepSpeed's names."""

    WEIGHTS = "lp_params"
    MASTERS = "hp_params"
    MOMENTS = "optim_states"
    GRADIENTS = "lp_grads"
    BUCKETS = "contiguous_grad_buffer"


class OffloadedState:
    """Owns the host memory of the weights, masters, moments and gradients that have left the device."""

    def __init__(self, state: TrainableState, resume_reduction: Callable[[], None]) -> None:
        """``resume_reduction`` gives the backend its buckets and its views of the slots again."""
        self._state, self._resume_reduction = state, resume_reduction
        self._away: dict[torch.Tensor, tuple[torch.device, torch.Tensor | None]] = {}
        """Each moved tensor's device, and the pinned buffer that it is in."""
        self._gradients: dict[Shard, torch.Tensor] | None = None
        self._backend_must_resume = False
        """Whether the backend has given up its buckets, or its views of the slots."""
        # Trainers offload at every step, and pinning is slow, so the buffers are kept for the next time.
        self._pinned = StateMemory(torch.device("cpu"), pinned=True)

    @property
    def holds_weights(self) -> bool:
        return bool(self._away) and not self._away.keys().isdisjoint(self._tensors([StateKind.WEIGHTS]))

    def offload(self, kinds: Collection[StateKind], pinned: bool, keep_gradients: bool) -> None:
        """Synchronize the device before and after."""
        state = self._state
        self._backend_must_resume |= StateKind.GRADIENTS in kinds or StateKind.BUCKETS in kinds
        for tensor in self._tensors(kinds):
            if not tensor.is_cpu and tensor.numel():
                buffer = self._pinned.empty(tensor.numel(), tensor.dtype) if pinned else None
                copy = torch.empty_like(tensor, device="cpu") if buffer is None else buffer.view(tensor.shape)
                self._away[tensor] = (tensor.device, buffer)
                tensor.data = copy.copy_(tensor.detach(), non_blocking=pinned)
        self._follow_masters()
        if StateKind.GRADIENTS in kinds and self._gradients is None and state.memory.device.type != "cpu":
            self._gradients = {shard: slot.cpu() for shard, slot in state.slots.by_shard.items() if keep_gradients}
            state.slots.clear()
            state.memory.trim()

    @torch.inference_mode(False)
    def reload(self, everything: bool = True) -> None:
        """Brings back everything, or only what a backward needs. It is local."""
        if everything:
            self._reload_tensors()
        if self._backend_must_resume:
            self._reload_gradients()
            self._resume_reduction()
            self._backend_must_resume = False
            get_accelerator().synchronize()

    def _reload_gradients(self) -> None:
        if self._gradients is not None:
            state = self._state
            state.slots.lay_out(state.by_shard(state.active))
            for shard, gradient in self._gradients.items():
                state.slots[shard].copy_(gradient)
            self._gradients = None

    def _reload_tensors(self) -> None:
        """If memory runs out, it can be called again."""
        if not self._away:
            return
        try:
            for tensor, (device, buffer) in list(self._away.items()):
                tensor.data = tensor.data.to(device, non_blocking=True)
                del self._away[tensor]
                if buffer is not None:
                    self._pinned.release(buffer)
        finally:
            get_accelerator().synchronize()
            self._follow_masters()

    def free(self) -> None:
        """The engine is being destroyed. Only the weights, which are the model's, go back."""
        for tensor in self._away.keys() - set(self._tensors([StateKind.WEIGHTS])):
            if (buffer := self._away.pop(tensor)[1]) is not None:
                self._pinned.release(buffer)
        self._gradients = None
        self._reload_tensors()
        self._pinned.trim()

    def _tensors(self, kinds: Collection[StateKind]) -> Iterator[torch.Tensor]:
        if StateKind.WEIGHTS in kinds:
            yield from (shard.storage for shard in self._state.shards.values())
        for cohort in self._state.store.cohorts:
            if StateKind.MASTERS in kinds:
                yield cohort.param
            if StateKind.MOMENTS in kinds:
                yield from cohort.state.arrays

    def _follow_masters(self) -> None:
        """A cohort's second reference to its master would keep the old memory alive."""
        for cohort in self._state.store.cohorts:
            if cohort.allocation.device != cohort.master.device:
                cohort.move_into(cohort.master, {})
