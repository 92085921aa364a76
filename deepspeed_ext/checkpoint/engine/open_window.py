"""The gradients of an open accumulation window, to and from a checkpoint.

Reduced gradients are stored as arrays, like masters. Gradients that a rank has not reduced yet are stored unreduced, so
that the save changes no sum and a resume on the same ranks is bit for bit. Any other resume reduces them in the load.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from ... import ops
from ...compat import current_device
from ...distributed.collectives import gather_objects
from ...distributed.shard_math import shard_of
from ...selection import TensorInfo
from ...state.shard import Shard
from ...state.tables import table_of
from ...training.job import TrainingJob
from ..format import schema
from ..format.array import Array
from ..format.schema import GRADIENT, array_key
from ..storage.reader import Source
from .arrays import Packed
from .context import CheckpointContext
from .locating import OPERATION


@dataclass(frozen=True)
class SavedWindow:
    """The gradients that this rank saves. It refers to the live tensors."""

    unfinished_micro_steps: int = 0
    record: schema.Window | None = None
    reduced: list[Array] = field(default_factory=list)
    local: dict[str, torch.Tensor] = field(default_factory=dict)
    is_lost: bool = False
    """True if the window is open but cannot be saved, because a micro-batch's gradient is incomplete."""


def capture(job: TrainingJob, operation: str) -> SavedWindow:
    """Call it on every rank."""
    window, backend, state, engine = job.window, job.backend, job.state, job.engine
    with job.coordinator.vote(operation) as vote:
        job.condition.require_sound()
        vote.window_open = window.is_open or window.is_torn
        if vote.window_open:
            job.offloaded.reload(everything=False)
    if not vote.window_open:
        return SavedWindow()
    done = engine.micro_steps % engine.gradient_accumulation_steps()
    everyone = gather_objects(backend.group, (window.is_torn, (done, window.to_compare())))
    is_whole = not any(torn or progress != everyone[0][1] for torn, progress in everyone)
    if not is_whole or (held := backend.held_gradients()) is None:
        return SavedWindow(done, is_lost=True)
    reduced = {tensor.name: _reduced_array(job, tensor) for tensor in state.active if tensor.param in held.reduced}
    record = schema.Window(
        micro_steps=done,
        stepped=window.is_between_micro_batches,
        complete=not window.is_between_micro_batches and engine.is_gradient_accumulation_boundary(),
        loss_scale=float(engine.optimizer.loss_scale),
        reduced={name: array.dtype for name, array in reduced.items()},
        divisor=backend.local_divisor,
    )
    local = {state.shard_of(param).name: gradient for param, gradient in held.local.items()}
    return SavedWindow(done, record, list(reduced.values()), local)


def _reduced_array(job: TrainingJob, tensor: TensorInfo) -> Array:
    shard, part, slots = job.state.shards[tensor], job.state.active[tensor], job.state.slots
    slot = slots[shard]
    packed = Packed(slot, None if shard in slots.packed else shard.table(part))
    return Array(array_key(GRADIENT, tensor.name, part), slot.dtype, packed.count, slot.device, packed.get)


def micro_steps_to_resume(manifest: schema.Manifest, accumulation_steps: int) -> int | None:
    """Converts the saved micro-batches to a count of this engine's. Returns None if that is no whole number."""
    assert manifest.window
    saved = manifest.counters.gradient_accumulation_steps
    if saved == accumulation_steps:
        return manifest.window.micro_steps
    count, rest = divmod(manifest.window.micro_steps * accumulation_steps, max(saved, 1))
    return count if manifest.window.stepped and count and not rest else None


class WindowLoad:
    """Restores an open window on one rank. The constructor reads and verifies all the gradients."""

    def __init__(
        self, context: CheckpointContext, source: Source, shards: Mapping[str, Shard], micro_steps: int
    ) -> None:
        job, manifest = context.job, source.manifest
        assert manifest.window
        self._job, self._shards, self._micro_steps = job, shards, micro_steps
        self._record, self._trainable = manifest.window, manifest.trainable
        same_ranks = context.world_size == manifest.world_size
        self._stays_local = same_ranks and job.backend.local_divisor == self._record.divisor
        self._reduced: dict[str, torch.Tensor] = {}
        for name, dtype in self._record.reduced.items():
            shard, part = shards[name], self._trainable[name]
            self._reduced[name] = values = torch.zeros(shard.size, dtype=dtype, device="cpu")
            Packed(values, shard.table(part)).fill(source.read(GRADIENT, name, part, shard))
        self._local: dict[str, torch.Tensor] = {}
        for saving_rank in range(context.rank, manifest.world_size, context.world_size):
            with schema.decoding(source.entry_point(saving_rank)):
                self._add_local(source.value(saving_rank, "gradients"))

    @torch.no_grad()
    def apply(self) -> None:
        """Call it on every rank, once the trainable set, the counters and the loss scale are restored."""
        job, group = self._job, self._job.backend.group
        factor = float(job.engine.optimizer.loss_scale) / self._record.loss_scale
        anywhere = {name for names in gather_objects(group, list(self._local)) for name in names}
        for name in self._trainable:
            reduced, local = self._reduced.get(name), self._local.get(name)
            if name in anywhere and not self._stays_local:
                share = self._reduce(name)
                reduced, local = share if reduced is None else share + reduced, None
            scaled = (None if gradient is None else gradient * factor for gradient in (reduced, local))
            job.backend.restore_gradient(self._shards[name], *scaled)
        job.window.resume(
            unreduced=bool(anywhere) and self._stays_local,
            between_micro_batches=self._record.stepped,
            complete=self._record.complete,
            micro_steps=self._micro_steps,
        )
        get_accelerator().synchronize()

    def _add_local(self, gradients: Mapping[str, torch.Tensor]) -> None:
        for name, gradient in gradients.items():
            size = self._trainable[name].numel
            if not (self._record.divisor and torch.is_tensor(gradient) and gradient.shape == (size,)):
                raise ValueError(f"the gradient of {name} does not fit its trainable part")
            self._local[name] = self._local[name].float() + gradient if name in self._local else gradient

    def _reduce(self, name: str) -> torch.Tensor:
        """Reduces the gradients that were saved unreduced, and returns this rank's shard of their mean."""
        shard, group = self._shards[name], self._job.backend.group
        with self._job.coordinator.vote(OPERATION):
            whole = torch.zeros(shard.info.numel, dtype=torch.float32, device="cpu")
            if name in self._local:
                ops.scatter(self._local[name].float(), table_of(self._trainable[name]), whole)
            whole = whole.to(current_device())
        dist.all_reduce(whole, group=group)
        return shard_of(whole, shard.partition.rank, shard.partition.world_size).cpu() / (self._record.divisor or 1)
