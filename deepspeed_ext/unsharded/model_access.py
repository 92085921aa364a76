"""A module that ZeRO-3 may have sharded, with or without an engine, and the ways a whole tensor gets in and out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import deepspeed.comm
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR, ZeroParamStatus
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.utils import is_quantized_partition, is_zero_param
from torch import nn

from ..distributed.agreement import Facts, agree
from ..errors import DeepSpeedExtError, UnsupportedError
from ..switching.switcher import Switcher
from ..zero3 import backend as stock
from ..zero3.optimizer import DynamicStage3Optimizer

T = TypeVar("T")


class ShardedModule:
    """If no parameter is sharded, nothing here communicates."""

    def __init__(self, target: Any) -> None:
        self.module, optimizer = _unwrap(target)
        owners = (getattr(param, "_z3_optimizer", None) for param in self.module.parameters())
        self.optimizer: Any = next((owner for owner in owners if owner is not None), optimizer)
        self.switcher: Switcher | None = None
        if isinstance(self.optimizer, DynamicStage3Optimizer):
            self.switcher = self.optimizer._switcher
        params = self.params
        self.group = self.switcher.group if self.switcher else params[0].ds_process_group if params else None
        self.is_sharded = bool(self.switcher or params)

    @property
    def params(self) -> list[Any]:
        """Those that are sharded."""
        return [param for param in self.module.parameters() if is_zero_param(param)]

    @property
    def is_first_rank(self) -> bool:
        return not self.is_sharded or dist.get_rank(self.group) == 0

    @property
    def has_stock_optimizer(self) -> bool:
        return self.switcher is None and isinstance(self.optimizer, DeepSpeedZeroOptimizer_Stage3)

    def agree(self, operation: str, prepare: Callable[[], T], facts_of: Callable[[T], Facts] = lambda _: {}) -> T:
        if not self.is_sharded:
            return prepare()

        def checked() -> T:
            self._check_shards(operation)
            get_accelerator().synchronize()  # a side stream may still be using the shards
            return prepare()

        return agree_natively(self.group, operation, checked, facts_of)

    def take_in(self) -> None:
        """Call it on every rank, before planning a change."""
        if self.switcher:
            self.switcher.take_in()

    def check_writable(self, action: str) -> None:
        if self.switcher:
            self.switcher.require_closed(action)
        if not self.is_sharded and self._has_other_masters():
            raise UnsupportedError(
                f"cannot {action}: this engine is not ZeRO-3, and its next step would restore the old weights from its "
                "own copy. Do it before deepspeed.initialize"
            )
        for param in self.params:
            if getattr(param, DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR, 0):
                raise DeepSpeedExtError(f"cannot {action} inside GatheredParameters; call it outside")
            busy = param.ds_status == ZeroParamStatus.INFLIGHT or param.ds_active_sub_modules
            if busy and self.optimizer is None:
                raise DeepSpeedExtError(f"cannot {action} while an engine is using the module; pass the engine")

    def release(self) -> None:
        """Finish all prefetches and drop every gathered copy, which a write is about to make stale."""
        if self.switcher:
            stock.quiesce(self.optimizer)
        offload = getattr(self.optimizer, "parameter_offload", self.optimizer)
        if isinstance(offload, DeepSpeedZeRoOffload):
            offload.partition_all_parameters()
        for param in self.params:
            param.partition()
        get_accelerator().synchronize()

    def first_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of the first rank's tensor."""
        return broadcast(tensor, self.group) if self.is_sharded else tensor.detach().clone()

    def _has_other_masters(self) -> bool:
        linked = any(hasattr(param, "_hp_mapping") for param in self.module.parameters())
        return linked or isinstance(self.optimizer, DeepSpeedOptimizer)

    def _check_shards(self, operation: str) -> None:
        for param in self.params:
            if is_quantized_partition(param.ds_tensor) or param.ds_tensor.final_location == "nvme":
                raise UnsupportedError(f"{operation} does not support weights that ZeRO quantizes or offloads to NVMe")
            if param.ds_zero_partition_world_size != dist.get_world_size(self.group):
                raise UnsupportedError(f"{operation} needs all parameters to be sharded over the same ranks")


def agree_natively(
    group: dist.ProcessGroup | None, operation: str, prepare: Callable[[], T], facts_of: Callable[[T], Facts]
) -> T:
    """``agree``, except that another library's error is raised as it is if every rank has that same error."""
    try:
        return agree(group, operation, prepare, facts_of)
    except DeepSpeedExtError as error:
        cause = error.__cause__
        if cause is None or str(error) != f"{operation} failed with {cause!r}":
            raise
    raise cause


def gather(param: Any) -> torch.Tensor:
    """The whole values, in new memory on the accelerator. For a sharded parameter, call it on every rank."""
    if not is_zero_param(param):
        return param.detach().clone()
    return gather_parts(param.ds_tensor, param.ds_shape, param.ds_process_group)


def gather_parts(part: torch.Tensor, shape: torch.Size, group: dist.ProcessGroup) -> torch.Tensor:
    part = part.detach().to(get_accelerator().current_device_name())
    whole = part.new_empty(part.numel() * dist.get_world_size(group))
    if whole.numel():
        deepspeed.comm.allgather_fn(_bytes(whole), _bytes(part), group=group)
    return whole[: shape.numel()].view(shape)


def broadcast(tensor: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    """A copy of the group's first rank's tensor, on the accelerator. On the other ranks only its layout is read."""
    copy = tensor.detach().new_empty(tensor.shape, device=get_accelerator().current_device_name())
    if dist.get_rank(group) == 0:
        copy.copy_(tensor.detach())
    if copy.numel():
        dist.broadcast(_bytes(copy), group=group, group_src=0)
    return copy


def cut(whole: torch.Tensor, rank: int, world_size: int) -> torch.Tensor:
    """A copy of one rank's flat part, padded as ZeRO pads it."""
    size = -(-whole.numel() // world_size)
    values = whole.detach().reshape(-1)[rank * size : (rank + 1) * size]
    part = values.new_zeros(size)
    part[: values.numel()] = values
    return part


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    # The backends know only some dtypes.
    return tensor.view(-1).view(torch.uint8)


def _unwrap(target: Any) -> tuple[nn.Module, Any]:
    if isinstance(target, DeepSpeedEngine):
        return target.module, target.optimizer
    if isinstance(target, nn.Module):
        return target, None
    if isinstance(target, DeepSpeedZeroOptimizer_Stage3):
        return target.module, target
    for wrapped in ("engine", "optimizer"):  # Accelerate's wrappers
        if hasattr(target, wrapped):
            return _unwrap(getattr(target, wrapped))
    raise DeepSpeedExtError(f"expected an engine, its optimizer or a model, and got {type(target).__name__}")
