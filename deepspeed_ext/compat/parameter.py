"""A parameter under ZeRO-3, and the ``GatheredParameters`` context that takes several."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import increment_version

from .releases import is_before

GATHERED_PARAMETERS = "deepspeed.runtime.zero.partition_parameters:GatheredParameters"
ZERO3_LINEAR = "deepspeed.runtime.zero.linear:LinearFunctionForZeroStage3.apply"
# Only some releases count how many GatheredParameters hold a parameter.
_GATHERED_DEPTH = "_deepspeed_ext_gathered_depth"
if TYPE_CHECKING:

    class ZeroParameter(nn.Parameter):
        """A parameter with the attributes that ZeRO-3 adds."""

        _z3_optimizer: Any
        ds_active_sub_modules: set[int]
        ds_id: int
        ds_numel: int
        ds_persist: bool
        ds_process_group: dist.ProcessGroup
        ds_secondary_tensor: torch.Tensor | None
        ds_shape: torch.Size
        ds_status: Any
        ds_tensor: Any
        ds_z3_leaf_module: nn.Module
        convert_to_zero_parameters: Callable[[list[nn.Parameter]], None]
        partition: Callable[[], None]


def as_zero_parameter(param: torch.Tensor) -> ZeroParameter:
    return cast("ZeroParameter", param)


def is_sharded(param: torch.Tensor) -> bool:
    return hasattr(param, "ds_id")


def own_parameter(module: nn.Module, key: str) -> nn.Parameter | None:
    """Reads a module's table, which gathers a weight on a lookup under ZeRO-3 and is no dict in a scripted module."""
    table = module._parameters
    return dict.get(table if isinstance(table, dict) else dict(table.items()), key)


def public_attributes(param: torch.Tensor) -> dict[str, Any]:
    """The attributes that have been set on a parameter, without private ones and those of ZeRO-3."""
    return {name: value for name, value in vars(param).items() if not name.startswith(("_", "ds_"))}


def id_of(param: torch.Tensor) -> int:
    """A number that is the same on every rank."""
    return as_zero_parameter(param).ds_id


def full_shape(param: torch.Tensor) -> torch.Size:
    """The shape of the whole tensor, whether ZeRO-3 has partitioned it or not."""
    return torch.Size(getattr(param, "ds_shape", param.shape))


def group_of_parameter(param: torch.Tensor) -> dist.ProcessGroup:
    return as_zero_parameter(param).ds_process_group


def local_weights(param: torch.Tensor) -> torch.Tensor:
    """This rank's flat shard, with its padding. For a parameter that is not sharded, the parameter."""
    return getattr(param, "ds_tensor", param)


def is_quantized_or_on_nvme(param: torch.Tensor) -> bool:
    shard = as_zero_parameter(param).ds_tensor
    return getattr(shard, "ds_quant_scale", None) is not None or shard.final_location == "nvme"


def is_persistent(param: torch.Tensor) -> bool:
    return as_zero_parameter(param).ds_persist


def is_released(param: torch.Tensor) -> bool:
    """Whether the parameter is neither gathered nor being gathered."""
    return as_zero_parameter(param).ds_status._name_ == "NOT_AVAILABLE"


def is_in_flight(param: torch.Tensor) -> bool:
    return as_zero_parameter(param).ds_status._name_ == "INFLIGHT"


def is_in_use(param: torch.Tensor) -> bool:
    """Whether a module is running with the parameter, or it is being prefetched."""
    return is_in_flight(param) or bool(as_zero_parameter(param).ds_active_sub_modules)


@torch.inference_mode(False)
def release(param: torch.Tensor) -> None:
    """Free the gathered copy. The shard is not written. Under hpZ, a secondary shard is made if there is none."""
    as_zero_parameter(param).partition()


@torch.inference_mode(False)
def free(param: torch.Tensor) -> None:
    """``release``, with no secondary shard."""
    from deepspeed.runtime.zero.partition_parameters import free_param

    free_param(param)


def has_secondary_shard(param: torch.Tensor) -> bool:
    return as_zero_parameter(param).ds_secondary_tensor is not None


def drop_secondary_shard(param: torch.Tensor) -> None:
    as_zero_parameter(param).ds_secondary_tensor = None


def set_gathered(param: torch.Tensor, whole: torch.Tensor) -> None:
    """Give a released parameter a gathered copy that DeepSpeed did not make."""
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    param.data = whole
    as_zero_parameter(param).ds_status = ZeroParamStatus.AVAILABLE


def drop_copies(param: torch.Tensor) -> None:
    """Drop the gathered copy, unless it is in use, and hpZ's secondary shard."""
    if not is_released(param) and not is_in_use(param):
        release(param)
    drop_secondary_shard(param)


def write_shard(param: torch.Tensor, values: torch.Tensor) -> None:
    """Overwrite this rank's shard of a released parameter."""
    as_zero_parameter(param).ds_tensor.copy_(values)
    as_zero_parameter(param).ds_secondary_tensor = None
    increment_version(param)  # as in PyTorch, a backward that needs the old values must fail


def shard_again(param: torch.Tensor, whole: torch.Tensor) -> None:
    """Give a sharded parameter new values, of any shape."""
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    zero = as_zero_parameter(param)
    zero.data = whole
    zero.ds_shape, zero.ds_numel = whole.shape, whole.numel()
    zero.ds_tensor = zero.ds_secondary_tensor = None
    zero.ds_status = ZeroParamStatus.AVAILABLE
    zero.partition()


def leaf_module_of(param: torch.Tensor) -> nn.Module | None:
    return getattr(param, "ds_z3_leaf_module", None)


def set_leaf_module(param: nn.Parameter, module: nn.Module) -> None:
    as_zero_parameter(param).ds_z3_leaf_module = module


def sharding_function(model: nn.Module) -> Callable[[list[nn.Parameter]], None]:
    """What shards new parameters as the model's were. It broadcasts the first rank's values."""
    return as_zero_parameter(next(model.parameters())).convert_to_zero_parameters


def is_gradient_complete(param: torch.Tensor) -> bool:
    """A module that runs its backward in tiles says no until the last."""
    return getattr(param, "ds_grad_is_ready", True)


def parameters_to_gather(context: Any) -> list[nn.Parameter]:
    """The parameters that a ``GatheredParameters`` gathers."""
    return context.params if context.enabled else []


def has_modifier_rank(context: Any) -> bool:
    return context.src_rank is not None


def is_inside_gathered_parameters(param: torch.Tensor) -> bool:
    return _GATHERED_DEPTH in vars(param)


def count_gathered_parameters(context: Any, change: int) -> None:
    """Record that a ``GatheredParameters`` has been entered (1) or left (-1)."""
    for param in parameters_to_gather(context):
        if (depth := vars(param).pop(_GATHERED_DEPTH, 0) + change) > 0:
            vars(param)[_GATHERED_DEPTH] = depth


def gathers_lists_safely(params: list[nn.Parameter]) -> bool:
    """Whether ``GatheredParameters`` can be trusted with these together.

    Older releases wait only for the last of the all-gathers, which gloo does not finish in order, and the oldest give
    every buffer the dtype of the first.
    """
    if len(params) < 2 or not is_before("0.19.8"):
        return True
    one_dtype = len({local_weights(param).dtype for param in params}) == 1
    return one_dtype and "gloo" not in dist.get_backend(as_zero_parameter(params[0]).ds_process_group)
