"""Keeps the reduction of gradients, and the whole weights, in step with the trainable set."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import compress
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from ... import compat
from ...distributed.collectives import broadcast, differ_by_rank, is_alone
from ...distributed.comparing import ToCompare
from ...distributed.shard_math import Partition
from ...errors import RankMismatchError, name_some, warn
from ...model.changes import ModelChanges
from ...runtime.backend import HeldGradients, Sent, ZeroGradOf
from ...selection import TensorInfo
from ...state.checksums import Checksums, content_digest
from ...state.cohort import PartsByShard
from ...state.gradient_slots import GradientSlots
from ...state.memory import StateOptions
from ...state.shard import Shard
from ...training.job import TrainingJob
from ..buckets import Entry, capped
from ..packed_backward import PackedBackward
from ..weight_gather import WeightGather
from .backward import Backward
from .reduction import ReductionOptions, RoundReduction
from .shard import WholeShard, flat_weights
from .stage0 import Stage0Reduction


class WholeBackend:
    """The ``Backend`` for whole weights. Call ``serve`` before the job starts."""

    forward_communicates = False

    def __init__(self, engine: compat.Engine, zero: compat.ZeroOptimizer) -> None:
        self._engine = engine
        self.zero = zero
        self._config = config = compat.config_of(engine).zero_config
        self._checksums: Checksums[Shard] = Checksums()
        self._dtype, accumulation = compat.data_types(engine)
        self.discards_between_micro_batches = _plain_deepspeed_discards(config.stage, self._dtype, accumulation)
        self.group = zero.dp_process_group
        offloaded = compat.offloads_optimizer(engine)
        self.state_options = StateOptions(
            device=torch.device("cpu") if offloaded else compat.current_device(),
            offloaded=offloaded,
            pinned=offloaded and config.offload_optimizer.pin_memory,
            master_dtype=zero.master_weights_and_grads_dtype,
            gradient_dtype=partial(gradient_dtype, accumulation),
            cohort_size=int(config.sub_group_size),
        )

    def serve(self, job: TrainingJob) -> None:
        engine, config, self._job = self._engine, self._config, job
        options = ReductionOptions(
            group=self.group,
            bucket_size=capped(config.reduce_bucket_size),
            reduce_scatter=config.reduce_scatter,
            overlap=config.overlap_comm,
            divisor=compat.divisor_of_engine(engine),
            communication_dtype=self._communication_dtype,
            gradient_dtype=self.state_options.gradient_dtype,
            is_boundary=engine.is_gradient_accumulation_boundary,
        )
        self.reduction = (RoundReduction if config.stage else Stage0Reduction)(options, job.state, job.window)
        self.backward = Backward(job, self.reduction, reduces_during_backward(config))
        # At stage 0 scripts expect every gradient in ``param.grad``.
        receiver = self.reduction.local.add_computed if config.stage else None
        self._packed_backward = PackedBackward(engine.module, receiver, job.window)
        self._params = list(engine.module.parameters())
        compat.link_whole_parameters(self.zero, self._params)
        # A function, which a deep copy of the model shares and does not follow into the engine.
        self._hook = engine.module.register_forward_pre_hook(lambda *_: self._bring_weights_back(), prepend=True)

    def stop(self) -> None:
        self._hook.remove()
        self.reduction.discard()
        compat.unlink_whole_parameters(self.zero, self._params)

    @property
    def kept_weights(self) -> dict[nn.Parameter, int]:
        return {}

    @property
    def backward_communicates(self) -> bool:
        return self.backward.reduces

    def shard(self, info: TensorInfo) -> Shard:
        partition = Partition.of(self.group)
        # A master in the same dtype and place is quicker copied than checked.
        copied = info.param.dtype == self.state_options.master_dtype and not self.state_options.offloaded
        return WholeShard(info, partition, self._checksums, is_watched=not copied)

    def suspend(self) -> None:
        get_accelerator().synchronize()

    def reduce_into(self, slots: GradientSlots) -> None:
        active = self._job.state.active
        self.reduction.follow(entries := [Entry(shard, active[shard.info]) for shard in slots.by_shard])
        self._after_step = self._gather_of(entries)
        self._checksums.keep_only(slots.by_shard)
        self._packed_backward.follow({entry.param: entry.part for entry in entries if entry.packed})

    def follow_model(self, changes: ModelChanges) -> None:
        model = self._engine.module
        for module in map(model.get_submodule, changes.modules):
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(compat.current_device()))
        removed = set(changes.removed.values())
        for param in changes.added.values():
            casts = param.is_floating_point() and param not in removed
            param.data = broadcast(param.data.to(self._dtype if casts else param.dtype), self.group)
        if reshaped := [name for name, param in changes.added.items() if param in removed]:
            warn(
                f"the shape of {name_some(reshaped)} has changed, so any optimizer state starts fresh. "
                "deepspeed_ext.hf.resize_token_embeddings keeps that of the rows that stay"
            )
        compat.unlink_whole_parameters(self.zero, removed)
        compat.link_whole_parameters(self.zero, changes.added.values())
        compat.reread_parameters(self._engine, self.zero)
        self._params = list(model.parameters())

    def give_up_memory(self, weights: bool, gradients: bool, buckets: bool) -> None:
        """There are no copies, and a bucket lives only while it is in flight."""

    def describe_passes(self) -> ToCompare:
        return {"the engine": self.backward.engine_name}

    def describe_backward(self, loss: torch.Tensor) -> str:
        """Every backward reduces the same buckets, whatever it uses."""
        self._bring_weights_back()
        return self.backward.engine_name

    def around_backward(self, loss: torch.Tensor, alike: bool) -> AbstractContextManager[None]:
        if not alike:
            raise RankMismatchError("the ranks have called backward() on different engines")
        return self.backward.of_engine()

    def discard_gradients(self, params: Collection[nn.Parameter] | None) -> None:
        self.reduction.discard(params)

    def multiply_gradients(self, factor: float) -> None:
        self.reduction.local.multiply(factor)

    def wait_for_gradients(self) -> None:
        self.reduction.fill_slots()

    @property
    def local_divisor(self) -> float:
        return compat.divisor_of_engine(self._engine)

    def held_gradients(self) -> HeldGradients:
        return self.reduction.held()

    def restore_gradient(self, shard: Shard, reduced: torch.Tensor | None, local: torch.Tensor | None) -> None:
        self.reduction.restore(shard, reduced, local)

    def end_backwards(self) -> bool:
        self.reduction.abandon()
        return self.reduction.has_local_gradients()

    def reduce_local_gradients(self) -> None:
        self.reduction.begin()
        self.reduction.finish()

    def begin_step(self) -> bool:
        self.reduction.fill_slots()
        self.reduction.discard()
        return False

    def drop_copies(self, stale: bool, trainable: bool) -> None:
        """There are no copies."""

    def prepare_publishing(self) -> Callable[[], None]:
        self._bring_weights_back()
        gather, timers = self._after_step.prepare(self._job.state.masters_in_one_piece()), self.zero.timers

        def publish() -> None:
            timers(compat.GATHER_TIMER).start()
            gather()
            timers(compat.GATHER_TIMER).stop()
            timers.log([compat.STEP_TIMER, compat.GATHER_TIMER])

        return publish

    @property
    def sent(self) -> Sent:
        return self.reduction.sent

    def catch_up(self, furthest: Sent) -> None:
        self.reduction.abandon()
        self.reduction.catch_up(furthest)

    def has_stale_weights(self) -> bool:
        return False

    def trust_weights(self) -> None:
        """There are no copies."""

    def _gather_of(self, entries: Iterable[Entry]) -> WeightGather:
        sent = () if is_alone(self.group) else entries  # a shard is a view of the whole weights
        return WeightGather(sent, self.group, capped(self._config.allgather_bucket_size), flat_weights)

    def publish_weights(self, parts: PartsByShard) -> None:
        with self._job.coordinator.vote("gathering weights"):
            self._bring_weights_back()
            gather = self._gather_of(Entry(shard, part) for shard, part in parts.items()).prepare()
        gather()

    def share_edit(self, params: list[nn.Parameter], rank: int) -> None:
        """Give every rank the values that this rank of the group has."""
        self._bring_weights_back()
        shards = {self._job.state.shard_of(param).name: param for param in params}
        with self._job.coordinator.vote("GatheredParameters") as vote:
            vote.must_match = {name: f"take {list(param.shape)} from rank {rank}" for name, param in shards.items()}
        for name in sorted(shards):
            shards[name].data.copy_(broadcast(shards[name], self.group, rank))

    @contextmanager
    def first_ranks_weights(self) -> Iterator[None]:
        params = {tensor.name: tensor.param for tensor in self._job.index.catalog if not is_alone(self.group)}
        with self._job.coordinator.vote("comparing weights"):
            digests = [content_digest(param) for param in params.values()]
        differing = list(compress(params, differ_by_rank(self.group, [int(text, 16) >> 2 for text in digests])))
        own = {params[name]: params[name].data for name in differing}
        try:
            for param in own:
                param.data = broadcast(param, self.group).to(param.device)
            yield
        finally:
            for param, data in own.items():
                param.data = data
        if differing:
            warn(f"{name_some(differing)} differ from rank to rank. As on plain DeepSpeed, rank 0's values were saved")

    def before_load(self) -> None:
        get_accelerator().synchronize()

    def after_load(self) -> None:
        """The weights are whole already."""

    def _communication_dtype(self, param: nn.Parameter) -> torch.dtype:
        """Under autocast, DeepSpeed sends narrower gradients only from stage 1 on."""
        return self.zero.get_param_comm_dtype(param) if self._config.stage else self.zero.communication_data_type

    @torch.compiler.disable
    def _bring_weights_back(self) -> None:
        if self._job.offloaded.holds_weights:
            self._job.offloaded.reload()


def gradient_dtype(accumulation: torch.dtype, param: nn.Parameter) -> torch.dtype:
    return torch.promote_types(param.dtype, accumulation)


def reduces_during_backward(zero_config: Any) -> bool:
    return zero_config.stage == 2 or (zero_config.stage == 1 and zero_config.overlap_comm)


def _plain_deepspeed_discards(stage: int, weights: torch.dtype, sums: torch.dtype) -> set[ZeroGradOf]:
    """Which ``zero_grad()`` reaches the place where DeepSpeed adds up the micro-batches."""
    if stage == 2:
        return set()
    if stage == 0 and weights == torch.float32:  # the script's optimizer has the model's own parameters
        return set(ZeroGradOf)
    return {ZeroGradOf.OPTIMIZER, ZeroGradOf.MODEL} if stage == 0 or sums == weights else {ZeroGradOf.OPTIMIZER}
