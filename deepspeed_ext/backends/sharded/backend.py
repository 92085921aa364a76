"""Keeps DeepSpeed's gradient reduction, and the gathering of weights, in step with the trainable set."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from ... import compat
from ...distributed.collectives import is_alone
from ...distributed.comparing import ToCompare
from ...distributed.flags import Flag
from ...distributed.shard_math import Partition
from ...model.changes import ModelChanges
from ...runtime.backend import HeldGradients, Sent, ZeroGradOf
from ...selection import TensorInfo
from ...state.cohort import PartsByShard
from ...state.gradient_slots import GradientSlots
from ...state.memory import StateOptions
from ...state.shard import Shard
from ...training.job import TrainingJob
from ..packed_backward import PackedBackward
from .collective_log import CollectiveLog
from .gathering.gatherer import Gatherer
from .gradient_hooks import GradientHooks
from .new_parameters import NewParameters
from .reduction import ShardedReduction
from .uneven_backward import describe_graph, uneven_backward

_COLLECTIVES = (
    "the weights that they have gathered and reduced. All ranks must run the same modules in the same order, or the "
    "module that chooses among them must be a ZeRO leaf module. Load a checkpoint before you train on"
)


class Stage3Shard(Shard):
    @property
    def weights(self) -> torch.Tensor:
        return compat.local_weights(self.param)


class Stage3Backend:
    """The ``Backend`` for sharded weights. It owns the objects that gather weights and reduce gradients."""

    forward_communicates = backward_communicates = True
    discards_between_micro_batches = (ZeroGradOf.OPTIMIZER,)
    local_divisor = None

    def __init__(self, engine: compat.Engine, zero: compat.Stage3Optimizer, budget: float) -> None:
        self.zero = zero
        self._new_parameters = NewParameters(engine, zero)
        self.log = CollectiveLog()
        self.gatherer = Gatherer(engine, zero, budget, self.log)
        self.reduction = ShardedReduction(zero, self.log, self._store_gradient)
        self.group = zero.dp_process_group
        self.state_options = StateOptions(
            device=torch.device("cpu") if zero.offload_optimizer else compat.current_device(),
            offloaded=zero.offload_optimizer,
            pinned=zero.offload_optimizer_pin_memory,
            master_dtype=zero.master_weights_and_grads_dtype,
            gradient_dtype=partial(compat.gradient_dtype, zero),
            cohort_size=int(zero.sub_group_size),
        )

    def serve(self, job: TrainingJob) -> None:
        """Call it before the job starts."""
        self._job = job
        self.hooks = GradientHooks(self.zero, self.reduction, job.window)
        self._packed_backward = PackedBackward(self.zero.module, self.reduction.packed.add_computed, job.window)

    @property
    def kept_weights(self) -> dict[nn.Parameter, int]:
        return self.gatherer.kept

    def shard(self, info: TensorInfo) -> Shard:
        return Stage3Shard(info, Partition.of(compat.group_of_parameter(info.param)))

    def suspend(self) -> None:
        get_accelerator().synchronize()
        self.gatherer.release_all()
        self.reduction.drop_slots()

    def reduce_into(self, slots: GradientSlots) -> None:
        params = [shard.param for shard in slots.by_shard]
        self.reduction.follow(slots, self.gatherer.layer_of)
        packed = self.reduction.packed.entries
        self._packed_backward.follow({param: entry.part for param, entry in packed.items()})
        self.hooks.watch(params)
        self.gatherer.follow_trainable(params, packed.values())

    def _store_gradient(self, shard: Shard, gradient: torch.Tensor) -> None:
        self._job.state.add_gradient(shard, gradient, compat.is_last_micro_batch(self.zero))

    def follow_model(self, changes: ModelChanges) -> None:
        self._new_parameters.register(changes)
        self.gatherer.follow_model()

    def give_up_memory(self, weights: bool, gradients: bool, buckets: bool) -> None:
        self.gatherer.release_all()
        if weights:
            self.gatherer.forget()
        if gradients:
            self.reduction.drop_slots()
        if buckets:
            compat.set_reduce_buckets(self.zero, {})

    def describe_passes(self) -> ToCompare:
        return {_COLLECTIVES: str(self.log), **self.gatherer.writes.to_compare(self.zero.param_names)}

    def describe_backward(self, loss: torch.Tensor) -> str:
        return "" if is_alone(self.group) else describe_graph(loss)

    def around_backward(self, loss: torch.Tensor, alike: bool) -> AbstractContextManager[None]:
        return nullcontext() if alike else uneven_backward(self.zero, self.gatherer, self.hooks, loss)

    def reduce_local_gradients(self) -> None:
        """A backward that the engine did not see leaves gradients in the buckets."""
        self.hooks.reduce_pending()
        self.reduction.finish()
        compat.wait_for_reduction(self.zero)

    def discard_gradients(self, params: Collection[nn.Parameter] | None) -> None:
        if params is not None:
            self.reduce_local_gradients()  # a bucket cannot give up a part of its content
        else:
            if self._job.window.is_open:
                compat.wait_for_reduction(self.zero)
            self.hooks.forget_pending()
            self.reduction.discard()
            compat.clear_gradients(self.zero)
        self._job.state.forget_gradients(params)

    def multiply_gradients(self, factor: float) -> None:
        self.reduce_local_gradients()
        state = self._job.state
        for shard in state.slots.written:
            state.slots[shard].mul_(factor)
            state.unstage(shard)

    def wait_for_gradients(self) -> None:
        compat.wait_for_reduction(self.zero)
        # Accelerate steps inside its backward, and DeepSpeed lets scripts read that step's gradient afterwards.
        if not self._job.window.has_just_stepped:
            self._job.state.fill_slots()

    def held_gradients(self) -> HeldGradients | None:
        self.reduce_local_gradients()
        if any(self.hooks.unreduced()):  # inside coalesce_grad_reduction
            return None
        self.wait_for_gradients()
        return HeldGradients(self._job.window.received, {})

    def restore_gradient(self, shard: Shard, reduced: torch.Tensor | None, local: torch.Tensor | None) -> None:
        if reduced is not None:
            self._job.state.set_gradient(shard, reduced)
            self._job.window.receive([shard.param])

    def end_backwards(self) -> bool:
        self.reduce_local_gradients()
        return False

    def begin_step(self) -> Flag:
        self._job.state.fill_slots()
        self._job.state.forget_gradients(None)
        compat.before_update(self.zero)
        return self.gatherer.before_step()

    def drop_copies(self, stale: bool, trainable: bool) -> None:
        if stale:
            self.gatherer.drop_stale()
        if trainable:
            self.gatherer.before_update()

    def prepare_publishing(self) -> Callable[[], None]:
        update_copies = self.gatherer.prepare_updating_copies(self._job.state.masters_in_one_piece())

        def publish() -> None:
            update_copies()
            compat.after_update(self.zero)

        return publish

    @property
    def sent(self) -> Sent:
        return Sent(self.log.collectives, self.gatherer.just_prefetched() or None)

    def catch_up(self, furthest: Sent) -> None:
        if self.log.collectives < furthest.collectives:
            self.gatherer.join_prefetch(set(furthest.last))
        self.gatherer.finish_prefetch()
        self.log.clear()

    def has_stale_weights(self) -> Flag:
        return self.gatherer.has_stale_copies()

    def trust_weights(self) -> None:
        self.gatherer.trust_copies()

    def publish_weights(self, parts: PartsByShard) -> None:
        get_accelerator().synchronize()  # the all-gather stream does not wait for the one that wrote the shards
        self.gatherer.forget(shard.param for shard in parts)

    def first_ranks_weights(self) -> AbstractContextManager[None]:
        return nullcontext()

    def before_load(self) -> None:
        get_accelerator().synchronize()
        self.gatherer.forget()
        self.log.clear()
        self.gatherer.writes.forget()

    def after_load(self) -> None:
        get_accelerator().synchronize()
        self.gatherer.gather_persistent()
