"""``deepspeed.zero.Init``, applied to a model after it has been built and not while it is."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from .. import compat
from ..distributed.collectives import broadcast


def named_for_fp32(init: compat.ZeroInit) -> list[str]:
    """The config's own ``keep_in_fp32_modules``, if it does not leave that to the model."""
    setting = compat.fp32_setting_of_init(init)
    return [] if isinstance(setting, str) else list(setting or ())


def shard_model(model: nn.Module, init: compat.ZeroInit, whole_of: Callable[[nn.Parameter], torch.Tensor]) -> None:
    """Shard the parameters one at a time and move the buffers, all with the first rank's values.

    ``whole_of`` gives a parameter's values. Call this on every rank, outside ``init``'s own block.
    """
    offloaded = init.remote_device != init.local_device  # DeepSpeed offloads parameters in one dtype
    kept = set() if offloaded else compat.kept_in_fp32(model, compat.fp32_setting_of_init(init), init.dtype)
    for param in model.parameters():
        dtype = torch.float32 if param in kept else init.dtype if param.is_floating_point() else param.dtype
        param.data = whole_of(param).to(init.local_device, dtype).contiguous()
        compat.shard_with_init(init, param)
    for buffer in model.buffers():
        buffer.data = broadcast(buffer, compat.group_of_init(init))
    compat.finish_init(init)
