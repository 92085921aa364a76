"""DeepSpeed's accelerator: the device, pinned memory, and the dtype of norms."""

from __future__ import annotations

import torch


def pinned_empty(numel: int, dtype: torch.dtype) -> torch.Tensor:
    from deepspeed.accelerator import get_accelerator

    if hasattr(get_accelerator(), "pin_empty"):
        return get_accelerator().pin_empty(numel, dtype=dtype)
    return get_accelerator().pin_memory(torch.empty(numel, dtype=dtype, device="cpu"))


def unpin(buffer: torch.Tensor) -> None:
    """A release that cannot be asked to pins only through torch, which unpins what is freed."""
    from deepspeed.accelerator import get_accelerator

    if hasattr(get_accelerator(), "unpin_memory"):
        get_accelerator().unpin_memory(buffer)


def norm_dtype() -> torch.dtype:
    """Double precision, where the device has it."""
    from deepspeed.runtime.zero import utils

    return utils.get_norm_dtype() if hasattr(utils, "get_norm_dtype") else torch.float64


def current_device() -> torch.device:
    from deepspeed.accelerator import get_accelerator

    return torch.device(get_accelerator().current_device_name())


def skip_shared_memory_op() -> None:
    """On CPUs DeepSpeed compiles an all-reduce at start-up, for which a job of one rank has no use."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def keep_for_present_stream(tensor: torch.Tensor) -> None:
    """Memory that another stream has allocated is then not used again before the present one is done with it."""
    from deepspeed.accelerator import get_accelerator

    if not get_accelerator().is_synchronized_device():
        tensor.record_stream(get_accelerator().current_stream())
