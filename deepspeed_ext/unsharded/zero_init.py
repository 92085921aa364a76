"""``deepspeed.zero.Init``, applied to a model after it has been built and not while it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern, tensors_to_keep_in_fp32
from deepspeed.runtime.zero import partition_parameters
from torch import nn

from .model_access import broadcast

Init = Any
"""A ``deepspeed.zero.Init``, which has no annotations."""


def enclosing_init() -> Init | None:
    """That of the ``with`` block that the caller is in."""
    init = partition_parameters.top_level_context
    return init if init is not None and init.patched else None


@contextmanager
def outside_init() -> Iterator[None]:
    """Inside the block, new modules stay whole and new tensors keep their dtype and device."""
    if enclosing_init() is None:
        yield
        return
    partition_parameters.shutdown_init_context()
    try:
        yield
    finally:
        partition_parameters.restore_init_context()


def named_for_fp32(init: Init) -> list[str]:
    """The config's own ``keep_in_fp32_modules``, if it does not leave that to the model."""
    return [] if isinstance(init.keep_in_fp32_modules, str) else list(init.keep_in_fp32_modules or ())


def shard_model(model: nn.Module, init: Init, whole_of: Callable[[nn.Parameter], torch.Tensor]) -> None:
    """Shard the parameters one at a time and move the buffers, all with the first rank's values. Collective.

    ``whole_of`` gives a parameter's values. Call this outside ``init``'s own block.
    """
    pattern = keep_in_fp32_pattern(model, init.keep_in_fp32_modules, init.dtype)
    offloaded = init.remote_device != init.local_device  # stock's offload holds one dtype
    kept = (
        set() if pattern is None or offloaded else {tensor for _, tensor, _ in tensors_to_keep_in_fp32(model, pattern)}
    )
    for param in model.parameters():
        dtype = torch.float32 if param in kept else init.dtype if param.is_floating_point() else param.dtype
        param.data = whole_of(param).to(init.local_device, dtype).contiguous()
        init._convert_to_zero_parameters([param])
    for buffer in model.buffers():
        buffer.data = broadcast(buffer, init.ds_process_group)
    if init.mem_efficient_linear:
        init._enable_mem_efficient_linear()
