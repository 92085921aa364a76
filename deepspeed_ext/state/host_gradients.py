"""Under optimizer offload, the gradients as the inner optimizer reads them: packed, widened and in host memory."""

from __future__ import annotations

from collections import defaultdict

import torch

from .. import ops
from .cohort import Cohort, Piece
from .cohort_store import CohortStore
from .gradient_slots import GradientSlots, joint_norm, norm
from .shard import Shard


class HostGradients:
    """Owns one buffer with a gradient for each active cohort, and the norm of each tensor's part of it.

    The backend stages a window's last gradient while that is still on the device, so that the packing, the widening
    and the norm cost the host nothing and overlap with backward. The step takes whatever is missing from the slots.
    """

    def __init__(self, store: CohortStore, slots: GradientSlots) -> None:
        self._store = store
        self._slots = slots
        self.buffer: torch.Tensor | None = None
        self.forget_layout()

    def allocate(self) -> None:
        size = sum(cohort.master.numel() for cohort in self._store.active)
        self.buffer = self._store.memory.empty(size, self._store.master_dtype)

    def clear(self) -> None:
        if self.buffer is not None:
            self._store.memory.release(self.buffer)
        self.buffer = None
        self.forget_layout()

    def forget_layout(self) -> None:
        """The active cohorts are about to be split or merged."""
        self._gradients: dict[Cohort, torch.Tensor] = {}
        self._places: dict[Shard, list[tuple[Piece, torch.Tensor]]] = defaultdict(list)
        self._norms: dict[Shard, torch.Tensor] = {}

    def stage(self, shard: Shard, gradient: torch.Tensor) -> None:
        """``gradient`` equals the shard's slot. Synchronize its stream before the step."""
        self._lay_out()
        norms = []
        for piece, target in self._places[shard]:
            packed = target if gradient.device == target.device else torch.empty_like(target, device=gradient.device)
            ops.gather(gradient, self._slots.table_of(piece), packed)
            norms.append(norm(packed))
            if packed is not target:
                target.copy_(packed, non_blocking=True)
        self._norms[shard] = joint_norm(norms) if norms else norm(gradient[:0])

    def unstage(self, shard: Shard) -> None:
        """The shard's slot has changed, or is about to."""
        self._norms.pop(shard, None)

    def norms(self) -> dict[Shard, torch.Tensor]:
        """Completes the buffer. The norm of this rank's part of a tensor may be on the host or on the device."""
        for shard, slot in self._slots.by_shard.items():
            if shard not in self._norms:
                self.stage(shard, slot)
        return self._norms

    def take(self) -> dict[Cohort, torch.Tensor]:
        """The caller may overwrite the gradients, so nothing counts as staged afterwards."""
        self.norms()
        self._norms = {}
        return self._gradients

    def _lay_out(self) -> None:
        if self._gradients:
            return
        assert self.buffer is not None
        cohorts = self._store.active
        parts = self.buffer.split([cohort.master.numel() for cohort in cohorts])
        self._gradients = dict(zip(cohorts, parts, strict=True))
        for cohort, gradient in self._gradients.items():
            for shard, piece in cohort.pieces.items():
                if piece.table.numel:
                    self._places[shard].append((piece, piece.of(gradient)))
