"""``deepspeed.zero.Init``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist
from torch import nn

ZERO_INIT = "deepspeed.runtime.zero.partition_parameters:Init"
GATHER_LIST = f"{ZERO_INIT}._allgather_params_coalesced"


class ZeroInit(Protocol):
    """A ``deepspeed.zero.Init``."""

    dtype: torch.dtype
    local_device: torch.device
    remote_device: torch.device | str


def enclosing_init() -> ZeroInit | None:
    """The ``zero.Init`` whose ``with`` block the caller is in."""
    from deepspeed.runtime.zero import partition_parameters

    init = partition_parameters.top_level_context
    return init if init is not None and init.patched else None


@contextmanager
def outside_init() -> Iterator[None]:
    """Inside the block, new modules stay whole and new tensors keep their dtype and device."""
    from deepspeed.runtime.zero import partition_parameters

    if enclosing_init() is None:
        yield
        return
    partition_parameters.shutdown_init_context()
    try:
        yield
    finally:
        partition_parameters.restore_init_context()


def group_of_init(init: ZeroInit) -> dist.ProcessGroup:
    return cast(Any, init).ds_process_group


def fp32_setting_of_init(init: ZeroInit) -> str | list[str] | None:
    """The config's ``keep_in_fp32_modules``."""
    return getattr(init, "keep_in_fp32_modules", None)


def shard_with_init(init: ZeroInit, param: nn.Parameter) -> None:
    """Broadcast the first rank's values, and shard them. Call it on every rank."""
    cast(Any, init)._convert_to_zero_parameters([param])


def finish_init(init: ZeroInit) -> None:
    """Leave behind what the ``with`` block would have."""
    from deepspeed.runtime.zero.linear import zero3_linear_wrap
    from deepspeed.runtime.zero.partition_parameters import InsertPostInitMethodToModuleSubClasses as Base

    if not cast(Any, init).mem_efficient_linear:
        return
    if hasattr(init, "_enable_mem_efficient_linear"):
        init._enable_mem_efficient_linear()
    elif not hasattr(Base, "linear_bk"):
        Base.linear_bk, nn.functional.linear = nn.functional.linear, zero3_linear_wrap
