"""``DeepSpeedConfig``, and the launcher that runs before it is read."""

from __future__ import annotations

import importlib.util
import operator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from .rebinding import rebound

PARSE_ZERO_CONFIG = "deepspeed.runtime.config:get_zero_config"
LOG_CONFIG = "deepspeed.runtime.config:DeepSpeedConfig.print_user_config"
CONFIGURE_BATCH_SIZE = "deepspeed.runtime.config:DeepSpeedConfig._configure_train_batch_size"
DISCOVER_RANKS = "deepspeed.comm.comm:mpi_discovery"
READ_HOSTFILE = "deepspeed.launcher.runner:fetch_hostfile"


class Config(Protocol):
    """A ``DeepSpeedConfig``. Its sections have the keys of the config file as attributes."""

    zero_config: Any
    compile_config: Any
    hybrid_engine: Any
    tensor_parallel_config: Any
    gradient_accumulation_steps: int
    train_micro_batch_size_per_gpu: int
    optimizer_name: str | None
    optimizer_params: dict[str, Any] | None
    load_universal_checkpoint: bool
    torch_autocast_enabled: bool
    torch_autocast_dtype: torch.dtype | None
    _param_dict: dict[str, Any]


class GatherLimits(NamedTuple):
    """The config's ``stage3_*`` limits, in elements."""

    live: int
    prefetch: int
    reuse_distance: int


def zero_config_class() -> type:
    """The pydantic model of ``zero_optimization``."""
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    return DeepSpeedZeroConfig


def parse_config(settings: dict[str, Any], world_size: int) -> Config:
    """Parses a config as a job of ``world_size`` ranks would. It needs no process group."""
    from deepspeed.runtime.config import DeepSpeedConfig

    class ConfigForWorldSize(DeepSpeedConfig):
        def _configure_train_batch_size(self) -> None:
            self.world_size = world_size
            super()._configure_train_batch_size()

    return ConfigForWorldSize(settings)


def optional_setting(config: Config, path: str) -> Any:
    """An attribute that only some releases have, such as ``zero_config.reflow``, or None."""
    try:
        return operator.attrgetter(path)(config)
    except AttributeError:
        return None


def config_dict(config: Config) -> dict[str, Any]:
    """The config as the user gave it."""
    return config._param_dict


def with_config_dict(config: Config, settings: dict[str, Any]) -> AbstractContextManager[None]:
    return rebound(config, "_param_dict", settings)


def is_offloaded(section: Any) -> bool:
    """``section`` is the parsed ``offload_optimizer`` or ``offload_param``."""
    return section is not None and section.device != "none"


def gather_limits(config: Config) -> GatherLimits:
    zero = config.zero_config
    return GatherLimits(int(zero.max_live_parameters), int(zero.prefetch_bucket_size), int(zero.max_reuse_distance))


def kept_in_fp32(model: nn.Module, setting: str | list[str] | None, dtype: torch.dtype) -> set[torch.Tensor]:
    """The tensors that ``data_types.keep_in_fp32_modules`` exempts from the cast to ``dtype``."""
    if not keeps_parameters_in_fp32():
        return set()
    from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern, tensors_to_keep_in_fp32

    pattern = keep_in_fp32_pattern(model, setting, dtype)
    return set() if pattern is None else {tensor for _, tensor, _ in tensors_to_keep_in_fp32(model, pattern)}


def keeps_parameters_in_fp32() -> bool:
    """At first the setting did not exist, and then it was for buffers alone."""
    name = "deepspeed.runtime.keep_in_fp32"
    return bool(importlib.util.find_spec(name)) and hasattr(importlib.import_module(name), "tensors_to_keep_in_fp32")


def forward_to_other_nodes(prefix: str) -> None:
    """Make the launcher pass on the environment variables whose names begin so."""
    from deepspeed.launcher.runner import EXPORT_ENVS

    if prefix not in EXPORT_ENVS:
        EXPORT_ENVS.append(prefix)
