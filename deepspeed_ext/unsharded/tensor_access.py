"""One parameter's gradient, master or moment in the shape of its shard, for DeepSpeed's ``safe_*`` functions.

Getters return copies. The master of a frozen element reads as its weight, and its gradient and moments as zeros.
Only the weight of a frozen element can be set.
"""

from __future__ import annotations

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from .. import ops
from ..compat import current_device, full_shape
from ..distributed.collectives import all_gather_shards
from ..distributed.shard_math import shard_of
from ..errors import DeepSpeedExtError
from ..ops.functional import newest_values
from ..state.cohort import Cohort, Piece
from ..state.cohort_store import Status
from ..state.shard import Shard
from ..state.tables import pack
from ..training.job import TrainingJob


class TensorAccess:
    """Owns no state. Make the ``full`` calls on every rank; a rank may make the ``local`` ones alone."""

    def __init__(self, job: TrainingJob) -> None:
        self._job = job
        self._backend = job.backend
        self._state = job.state
        self._window = job.window

    def local_gradient(self, param: nn.Parameter) -> torch.Tensor | None:
        shard = self._state.shard_of(param)
        if not param.requires_grad or shard.info not in self._state.active:
            return None
        self._wait_for_gradients()
        return self._state.slots.read(shard, self._state.active[shard.info], current_device())

    def full_gradient(self, param: nn.Parameter) -> torch.Tensor | None:
        gradient = self.local_gradient(param)
        return None if gradient is None else self._all_gather(param, gradient)

    def set_gradient(self, param: nn.Parameter, value: torch.Tensor, full: bool) -> None:
        if not param.requires_grad:
            return
        shard, value = self._writable(param, value, full)
        self._wait_for_gradients()
        self._state.set_gradient(shard, value)
        if full:  # a local write may be made on one rank alone, and the window must be the same on all
            self._window.receive([param])

    def local_state(self, param: nn.Parameter, key: str | None) -> torch.Tensor | None:
        """Returns the moment ``key``, or the master if that is None. A moment is zero before its first step."""
        if not param.requires_grad:
            return None
        shard, store = self._state.shard_of(param), self._state.store
        values = torch.zeros(shard.size, dtype=store.master_dtype, device=current_device())
        if key is None:
            values[: len(shard.weights)].copy_(shard.weights)
        weights = values.to(shard.weights.dtype, copy=True)
        for cohort, piece in self._pieces(shard):
            if key is None or cohort.steps:
                ops.scatter(piece.of(_flat(cohort, key, shard)).to(values.device), piece.table, values)
        if key is not None:
            return values
        # Report an edited weight, but leave the master until the next step: the script may yet undo the edit.
        return newest_values(values, weights).to(store.master_dtype)

    def full_state(self, param: nn.Parameter, key: str | None) -> torch.Tensor | None:
        # A rank that holds no element of the trainable part cannot tell that the key is wrong.
        with self._job.coordinator.vote("reading optimizer state"):
            values = self.local_state(param, key)
        return None if values is None else self._all_gather(param, values)

    def set_state(self, param: nn.Parameter, value: torch.Tensor, key: str | None, full: bool) -> None:
        if key is None:
            self._set_weights(param, value, full)
        elif param.requires_grad:
            self._set_moment(param, value, key, full)

    def _set_weights(self, param: nn.Parameter, value: torch.Tensor, full: bool) -> None:
        shard = self._state.shard_of(param)
        value = _like_shard(shard, value, full)
        self._state.set_masters(shard, value)
        real = shard.stop - shard.start
        # Round through the masters' dtype, or the next check for edits could take the rounding for one.
        shard.weights[:real].copy_(value[:real].to(self._state.store.master_dtype))
        get_accelerator().synchronize()
        if full:
            self._backend.publish_weights({shard: shard.info.whole})

    def _set_moment(self, param: nn.Parameter, value: torch.Tensor, key: str, full: bool) -> None:
        shard, value = self._writable(param, value, full)
        store = self._state.store
        if any(store.cohorts[c] is Status.ACTIVE and not c.steps for c, _ in store.pieces_of(shard)):
            raise DeepSpeedExtError(f"{shard.name} has no {key!r} to set before its first optimizer step")
        targets = [(piece, piece.of(_flat(cohort, key, shard))) for cohort, piece in self._pieces(shard)]
        for piece, target in targets:
            pack(value, piece.table, target)
        get_accelerator().synchronize()

    def _wait_for_gradients(self) -> None:
        if self._window.unreduced:
            raise DeepSpeedExtError(
                "the gradients have not been reduced yet; use them after the window's last backward, or call "
                "engine.optimizer.reduce_gradients() first"
            )
        self._job.offloaded.reload(everything=False)
        self._backend.wait_for_gradients()

    def _pieces(self, shard: Shard) -> list[tuple[Cohort, Piece]]:
        store = self._state.store
        held = ((cohort, piece) for cohort, piece in store.pieces_of(shard) if piece.table.numel)
        return [(cohort, piece) for cohort, piece in held if store.cohorts[cohort] is Status.ACTIVE]

    def _all_gather(self, param: nn.Parameter, local: torch.Tensor) -> torch.Tensor:
        return all_gather_shards(local, full_shape(param), self._state.shard_of(param).partition.group)

    def _writable(self, param: nn.Parameter, value: torch.Tensor, full: bool) -> tuple[Shard, torch.Tensor]:
        shard = self._state.shard_of(param)
        if shard.info not in self._state.active:
            raise DeepSpeedExtError(f"{shard.name} has no optimizer state yet; call refresh_trainable() first")
        return shard, _like_shard(shard, value, full)


def _like_shard(shard: Shard, value: torch.Tensor, full: bool) -> torch.Tensor:
    expected = shard.info.numel if full else shard.size
    if value.numel() != expected:
        raise DeepSpeedExtError(f"the value for {shard.name} has {value.numel()} elements and needs {expected}")
    rank, world_size, _ = shard.partition
    return shard_of(value, rank, world_size) if full else value.detach().reshape(-1).contiguous()


def _flat(cohort: Cohort, key: str | None, shard: Shard) -> torch.Tensor:
    if key is None:
        return cohort.master
    moments = cohort.state.moments
    if key not in moments:
        raise DeepSpeedExtError(f"the optimizer keeps no {key!r} for each element of {shard.name}, only {[*moments]}")
    return moments[key]
