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
from ..distributed.collectives import all_gather_shards, broadcast
from ..distributed.shard_math import shard_of
from ..errors import DeepSpeedExtError
from ..ops.functional import newest_values
from ..state.cohort import Cohort, Piece, WholeCohort
from ..state.cohort_store import Status
from ..state.shard import Shard
from ..state.tables import pack, table_of, unpack
from ..state.update_rule import classify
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
                ops.scatter(_own_values(cohort, piece, key).to(values.device), piece.table, values)
        if key is not None:
            return values
        # Report an edited weight, but leave the master until the next step: the script may yet undo the edit.
        return newest_values(values, weights).to(store.master_dtype)

    def full_state(self, param: nn.Parameter, key: str | None) -> torch.Tensor | None:
        if key is not None and param.requires_grad and (cohort := self._whole_cohort(param)):
            return self._whole_moment(cohort, key)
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
        given, store = value, self._state.store
        shard, value = self._writable(param, value, full)
        if any(store.cohorts[c] is Status.ACTIVE and not c.steps for c, _ in store.pieces_of(shard)):
            raise DeepSpeedExtError(f"{shard.name} has no {key!r} to set before its first optimizer step")
        if cohort := self._whole_cohort(param):
            if not full and shard.partition.world_size > 1:
                raise _not_sharded(cohort, key)
            with self._job.coordinator.vote("setting optimizer state"):
                if cohort.is_held:
                    pack(given.detach().reshape(-1), table_of(cohort.part), _moment(cohort, key, shard))
        else:
            targets = [(piece, _own_values(cohort, piece, key)) for cohort, piece in self._pieces(shard)]
            for piece, target in targets:
                pack(value, piece.table, target)
        get_accelerator().synchronize()

    def _whole_cohort(self, param: nn.Parameter) -> WholeCohort | None:
        store = self._state.store
        cohorts = (cohort for cohort, _ in store.pieces_of(self._state.shard_of(param)))
        return next((c for c in cohorts if isinstance(c, WholeCohort) and store.cohorts[c] is Status.ACTIVE), None)

    def _whole_moment(self, cohort: WholeCohort, key: str) -> torch.Tensor:
        shard = cohort.shard
        with self._job.coordinator.vote("reading optimizer state"):
            values = torch.zeros(shard.shape, dtype=cohort.master.dtype, device=current_device())
            if cohort.is_held and cohort.steps:
                unpack(_moment(cohort, key, shard), table_of(cohort.part), values.view(-1))
        return values if cohort.owner is None else broadcast(values, shard.partition.group, cohort.owner)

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


def _own_values(cohort: Cohort, piece: Piece, key: str | None) -> torch.Tensor:
    """Returns a view of a piece's master or moment."""
    if key is None:
        return piece.of(cohort.master)
    if not isinstance(cohort, WholeCohort):
        return piece.of(_moment(cohort, key, piece.shard))
    if cohort.owner is not None and piece.shard.partition.world_size > 1:
        raise _not_sharded(cohort, key)
    return _moment(cohort, key, piece.shard)[piece.shard.stretch_of(piece.part)]


def _moment(cohort: Cohort, key: str, shard: Shard) -> torch.Tensor:
    moments = classify(cohort.state.entries, cohort.key).moments
    if key not in moments:
        raise DeepSpeedExtError(f"the optimizer keeps no {key!r} for each element of {shard.name}, only {[*moments]}")
    return moments[key].view(-1)


def _not_sharded(cohort: WholeCohort, key: str) -> DeepSpeedExtError:
    return DeepSpeedExtError(
        f"the optimizer keeps the {key!r} of {cohort.shard.name} whole and not in shards; use "
        "safe_get_full_optimizer_state or safe_set_full_optimizer_state, on every rank"
    )
