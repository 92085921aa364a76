"""A ZeRO optimizer of any stage, and the links from parameters to it."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from .loss_scaler import LossScaler
from .parameter import is_sharded, local_weights

# What wall_clock_breakdown calls the parts of a step.
STEP_TIMER, GATHER_TIMER = "optimizer_step", "optimizer_allgather"
_DESTROYED = "_deepspeed_ext_destroyed"


class ZeroOptimizer(Protocol):
    """A ZeRO optimizer of any stage."""

    module: nn.Module
    optimizer: torch.optim.Optimizer
    dp_process_group: dist.ProcessGroup
    dtype: torch.dtype
    communication_data_type: torch.dtype
    clip_grad: float
    loss_scale: Any
    loss_scaler: LossScaler
    timers: Any
    master_weights_and_grads_dtype: torch.dtype
    param_names: dict[nn.Parameter, str]
    torch_autocast_enabled: bool

    def get_param_comm_dtype(self, param: nn.Parameter) -> torch.dtype: ...


def is_optimizer_wrapper(candidate: object) -> bool:
    """Whether the object is a DeepSpeed optimizer that keeps master weights: ZeRO's, or a mixed-precision one."""
    from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer

    return isinstance(candidate, DeepSpeedOptimizer)


def is_inference_only(optimizer: object) -> bool:
    """Whether the object is the engine's stand-in for a missing optimizer: at stage 3, or at stage 0 in bf16."""
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

    return isinstance(optimizer, DeepSpeedZeRoOffload) or not getattr(optimizer, "using_real_optimizer", True)


def mark_destroyed(engine: object) -> None:
    """Only some releases keep such a record themselves."""
    vars(engine)[_DESTROYED] = True
    if is_optimizer_wrapper(optimizer := vars(engine).get("optimizer")):
        vars(optimizer)[_DESTROYED] = True


def is_destroyed(owner: object) -> bool:
    return _DESTROYED in vars(owner)


def optimizer_of_parameter(param: torch.Tensor) -> ZeroOptimizer | None:
    zero = getattr(param, "_z3_optimizer", None) or getattr(vars(param).get("get_full_hp_param"), "zero", None)
    return None if zero is None or is_destroyed(zero) else zero


def optimizer_of(model: nn.Module) -> ZeroOptimizer | None:
    """The ZeRO-3 optimizer, or ours at a lower stage, that trains the model or one that it is a part of."""
    # The first parameter may be a new one, which no engine knows yet.
    return next(filter(None, map(optimizer_of_parameter, model.parameters())), None)


def has_masters_below_stage3(model: nn.Module) -> bool:
    return any(hasattr(param, "_hp_mapping") for param in model.parameters())


def optimizer_below_stage3(model: nn.Module) -> object | None:
    """The ZeRO-1 or ZeRO-2 optimizer that trains the model."""
    return next(filter(None, (getattr(param, "_zero_optimizer", None) for param in model.parameters())), None)


def record_step(zero: Any, overflow: bool, norm: torch.Tensor | float) -> None:
    """Leaves a step's outcome where the engine reads it, and updates the loss scale."""
    zero.overflow, zero._global_grad_norm = overflow, norm
    zero.loss_scaler.update_scale(overflow)


def master_dtype(zero: Any, engine: Any, offloads: bool, require_cpu_adam: Callable[[], None]) -> torch.dtype:
    """Let a ZeRO optimizer check and record the settings for 16-bit masters, as DeepSpeed's constructors do."""
    settings = {
        "fp16_master_weights_and_gradients": engine.fp16_master_weights_and_gradients(),
        "bf16_master_weights_and_gradients": engine.bf16_master_weights_and_gradients(),
        "bf16_optimizer_states": engine.bf16_optimizer_states(),
        "offload_enabled": offloads,
    }
    names = inspect.signature(zero._configure_master_weights).parameters
    return zero._configure_master_weights(
        **{name: require_cpu_adam if name.endswith("_validator") else settings[name] for name in names}
    )


def scales_in_kernel(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer's ``step`` takes a ``grad_scale``."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return type(optimizer) is DeepSpeedCPUAdam and getattr(optimizer, "grad_scale_supported", bool)()


def is_kept_in_fp32(zero: ZeroOptimizer, param: nn.Parameter) -> bool:
    return is_sharded(param) and local_weights(param).dtype == torch.float32 != zero.dtype


def communication_dtype(zero: ZeroOptimizer, param: nn.Parameter) -> torch.dtype:
    """Older releases would ask whether any engine of the process has used ``torch_autocast``."""
    from deepspeed.runtime.torch_autocast import get_comm_dtype

    if is_kept_in_fp32(zero, param):
        return torch.float32
    return get_comm_dtype(param) if zero.torch_autocast_enabled else zero.communication_data_type


class _Accessor:
    """A method that the ``safe_get_*`` and ``safe_set_*`` functions call on a whole parameter."""

    def __init__(self, zero: ZeroOptimizer, method: str, param: nn.Parameter) -> None:
        self.zero, self._method, self._param = zero, method, param

    def __call__(self, *args: Any) -> Any:
        place = int(self._method.startswith("set"))
        return getattr(self.zero, self._method)(*args[:place], self._param, *args[place:])

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickling a parameter takes its attributes along, and must not take the engine."""
        return OrderedDict, ()


_ACCESSORS = {
    "get_full_hp_param": "get_full_hp_param",
    "set_full_hp_param": "set_full_hp_param",
    "get_full_hp_grad": "get_fp32_grad_for_param",
    "set_full_hp_grad": "set_fp32_grad_for_param",
}


def link_whole_parameters(zero: ZeroOptimizer, params: Iterable[nn.Parameter]) -> None:
    for param in params:
        vars(param).update({name: _Accessor(zero, method, param) for name, method in _ACCESSORS.items()})
        vars(param).update(_hp_mapping=None, _hp_grad=None)


def unlink_whole_parameters(zero: ZeroOptimizer, params: Iterable[nn.Parameter]) -> None:
    for param in params:
        if optimizer_of_parameter(param) is zero:  # a frozen one may be shared with a later engine's model
            for name in (*_ACCESSORS, "_hp_mapping", "_hp_grad"):
                del vars(param)[name]
