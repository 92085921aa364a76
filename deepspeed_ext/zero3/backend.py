"""Keeps DeepSpeed's gradient reduction and prefetcher in step with the trainable set."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from .. import compat
from ..distributed.collectives import is_alone
from ..selection import TensorInfo
from ..state.gradient_slots import GradientSlots
from ..state.shard import Shard
from ..state.trainable_state import StateOptions
from ..switching.model_changes import ModelChanges
from .gradient_hooks import GradientHooks
from .new_parameters import NewParameters
from .reuse_distance import ReuseIndex
from .uneven_backward import describe_graph, uneven_backward


class Stage3Shard(Shard):
    @property
    def weights(self) -> torch.Tensor:
        return compat.local_weights(self.param)


class Stage3Backend:
    """The ``Backend`` for sharded weights. It owns the gradient hooks, and what DeepSpeed knows of the slots."""

    def __init__(self, engine: compat.Engine, zero: compat.Stage3Optimizer) -> None:
        self._zero = zero
        self._new_parameters = NewParameters(engine, zero)
        self.hooks = GradientHooks(zero)
        self.group = zero.dp_process_group
        self.optimizer = zero.optimizer
        self.state_options = StateOptions(
            device=torch.device("cpu" if zero.offload_optimizer else get_accelerator().current_device_name()),
            offloaded=zero.offload_optimizer,
            pinned=zero.offload_optimizer_pin_memory,
            master_dtype=zero.master_weights_and_grads_dtype,
            gradient_dtype=partial(compat.gradient_dtype, zero),
            cohort_size=int(zero.sub_group_size),
        )
        prefetcher = compat.Prefetcher(zero)
        prefetcher.release_policy = ReuseIndex(prefetcher)

    @property
    def loss_scaler(self) -> compat.LossScaler:
        return self._zero.loss_scaler

    def shard(self, info: TensorInfo, param: nn.Parameter) -> Shard:
        return Stage3Shard(info, param, compat.partition_of(param))

    def suspend(self) -> None:
        get_accelerator().synchronize()
        # The trace includes backward, whose length depends on the set. DeepSpeed would never notice a shorter one.
        compat.forget_trace(self._zero)
        compat.set_gradient_partitions(self._zero, {}, {})

    def reduce_into(self, slots: GradientSlots) -> None:
        by_param = {shard.param: slot for shard, slot in slots.by_shard.items()}
        compat.set_gradient_partitions(self._zero, by_param, slots.buffers)
        compat.fit_reduce_buckets(self._zero, by_param)
        self.hooks.watch(by_param)

    def follow_model(self, changes: ModelChanges) -> None:
        self._new_parameters.register(changes)

    def give_up_memory(self, gradients: bool, buckets: bool) -> None:
        compat.release_all(self._zero)
        if gradients:
            compat.set_gradient_partitions(self._zero, {}, {})
        if buckets:
            compat.fit_reduce_buckets(self._zero, ())

    def describe_backward(self, loss: torch.Tensor) -> str:
        return "" if is_alone(self.group) else describe_graph(loss)

    def uneven_backward(self, loss: torch.Tensor) -> AbstractContextManager[None]:
        return uneven_backward(self._zero, self.hooks, loss)

    def discard_gradients(self) -> None:
        self._zero.zero_grad()

    def wait_for_gradients(self) -> None:
        compat.wait_for_reduction(self._zero)

    def mark_gradient_written(self, shard: Shard) -> None:
        compat.mark_gradient_written(self._zero, shard.param)

    def publish_weights(self, shards: Iterable[Shard]) -> None:
        get_accelerator().synchronize()  # the all-gather stream does not wait for the one that wrote the shards
        for shard in shards:
            compat.drop_copies(shard.param)

    def before_load(self) -> None:
        self._zero.checkpoint_event_prologue()
        for param in self._zero.module.parameters():
            compat.drop_copies(param)

    def after_load(self) -> None:
        self._zero.checkpoint_event_epilogue()
