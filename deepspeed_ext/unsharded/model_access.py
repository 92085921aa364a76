"""A module that ZeRO-3 may have sharded, with or without an engine, and the checks before it is read or written."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import nn

from .. import compat
from ..config.block import BLOCK_PATH
from ..distributed.collectives import Group, all_gather_shards, broadcast
from ..distributed.comparing import digest
from ..distributed.requests import Requests
from ..errors import DeepSpeedExtError, UnsupportedError
from ..runtime.coordinator import Coordinator, Vote
from ..training.interruption import in_step_with_other_ranks
from ..training.job import job_of

Fetch = Callable[[nn.Parameter], torch.Tensor]
"""Returns a copy of a whole parameter in host memory."""


class ModelAccess:
    """Serves one call that reads or writes a module's whole tensors. If nothing is sharded, it does not communicate."""

    def __init__(self, module: nn.Module, optimizer: object) -> None:
        """``optimizer`` belongs to the module's engine, and is None if there is no engine."""
        self.module = module
        self.optimizer = optimizer
        self.job = job_of(optimizer)
        params = self.params
        self.is_sharded = bool(self.job or params)
        self.group: Group = None
        if self.is_sharded:
            self.group = self.job.backend.group if self.job else compat.group_of_parameter(params[0])

    @property
    def params(self) -> list[nn.Parameter]:
        """The parameters that are sharded."""
        return [param for param in self.module.parameters() if compat.is_sharded(param)]

    @property
    def is_first_rank(self) -> bool:
        return not self.is_sharded or dist.get_rank(self.group) == 0

    @property
    def plain_optimizer(self) -> compat.Stage3Optimizer | None:
        """The ZeRO-3 optimizer of an engine whose config lacks our block."""
        return None if self.job else compat.as_stage3_optimizer(self.optimizer)

    @contextmanager
    def vote(self, operation: str) -> Iterator[Vote]:
        """As ``Coordinator.vote``. An error that every rank has keeps its type, as it would in an unsharded model."""
        if not self.is_sharded:
            yield Vote()
            return
        in_step = in_step_with_other_ranks(self.job, operation) if self.job else nullcontext()
        with in_step, Coordinator(self.group).vote(operation, keep_error_type=True) as vote:
            self.check_shards(operation)
            get_accelerator().synchronize()  # a side stream may still be using the shards
            yield vote

    def follow_model(self) -> None:
        """Let the engine register new parameters. Call it on every rank, before planning a change."""
        if self.job:
            self.job.switcher.follow_model()

    def check_writable(self, action: str) -> None:
        if self.job:
            self.job.window.require_closed(action)
            self.job.offloaded.reload()
        has_masters = compat.has_masters_below_stage3(self.module) or compat.is_optimizer_wrapper(self.optimizer)
        if has_masters and not self.is_sharded and not compat.is_inference_only(self.optimizer):
            raise UnsupportedError(
                f"cannot {action}: this engine is not ZeRO-3, and its next step would restore the old weights from its "
                f"own copy. Do it before deepspeed.initialize, or add the {BLOCK_PATH} block to the config"
            )
        for param in self.params:
            if compat.is_inside_gathered_parameters(param):
                raise DeepSpeedExtError(f"cannot {action} inside GatheredParameters; call it outside")
            if compat.is_in_use(param) and self.optimizer is None:
                raise DeepSpeedExtError(f"cannot {action} while an engine is using the module; pass the engine")

    def release(self) -> None:
        """Finish all prefetches and drop every gathered copy, which a write is about to make stale."""
        if self.job:
            self.job.backend.before_load()
        compat.release_all(self.optimizer)
        for param in self.params:
            compat.release(param)
        get_accelerator().synchronize()

    def from_first_rank(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a copy of the first rank's tensor."""
        return broadcast(tensor, self.group) if self.is_sharded else tensor.detach().clone()

    def check_shards(self, operation: str) -> None:
        for param in self.params:
            if compat.is_quantized_or_on_nvme(param):
                raise UnsupportedError(f"{operation} does not support weights that ZeRO quantizes or offloads to NVMe")
            if dist.get_world_size(compat.group_of_parameter(param)) != dist.get_world_size(self.group):
                raise UnsupportedError(f"{operation} needs all parameters to be sharded over the same ranks")


def gather(param: torch.Tensor) -> torch.Tensor:
    """Returns a copy of the whole tensor. For a sharded one, call it on every rank; the copy is on the accelerator."""
    if not compat.is_sharded(param):
        return param.detach().clone()
    return all_gather_shards(compat.local_weights(param), compat.full_shape(param), compat.group_of_parameter(param))


def with_whole_parameters(
    access: ModelAccess, operation: str, work: Callable[[Fetch], None], every_rank: bool = False
) -> None:
    """Run ``work`` on the first rank, or on every rank. It may fetch parameters, and must not communicate otherwise.

    Each fetch is announced, so the other ranks need not know the work, and no rank waits for a rank that has failed.
    """
    params = access.params
    layout = [(tuple(compat.full_shape(param)), param.dtype) for param in params]
    with access.vote(operation) as vote:
        vote.must_match = {"the model's shapes": digest(layout), "rank0_only": str(not every_rank)}
    requests = Requests(access.group, lambda number: gather(params[number]))
    numbers = {param: number for number, param in enumerate(params)}

    def fetch(param: nn.Parameter) -> torch.Tensor:
        return (requests.ask(numbers[param]) if param in numbers else param.detach()).to("cpu", copy=True)

    failure = None
    try:
        if every_rank or access.is_first_rank:
            work(fetch)
    except Exception as error:
        failure = error
    if params:
        requests.serve()

    with access.vote(operation):
        if failure:
            raise failure
