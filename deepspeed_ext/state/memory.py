"""Allocation of masters and gradient buffers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from deepspeed.accelerator import get_accelerator

from .. import compat


@dataclass(frozen=True, kw_only=True)
class StateOptions:
    """Where and in which dtypes the DeepSpeed config puts gradients and optimizer state."""

    device: torch.device
    offloaded: bool = False
    pinned: bool = False
    master_dtype: torch.dtype = torch.float32
    gradient_dtype: Callable[[torch.nn.Parameter], torch.dtype] = lambda param: param.dtype
    cohort_size: int = 10**9
    """The elements on a rank at which a cohort is full. It bounds the temporary memory of a step and of a switch."""


class StateMemory:
    """Allocates buffers on the optimizer's device, which is the host under offload.

    Block-wise training swaps a block for one of the same size, and fresh or pinned pages are most of what that costs.
    So a released buffer is kept until the end of the switch, or until a request for another size needs the room.
    """

    def __init__(self, device: torch.device, pinned: bool) -> None:
        self.device = device
        self._pinned = pinned
        self._spares: list[torch.Tensor] = []
        self._has_unpinned = False

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if numel == 0:
            return torch.empty(0, dtype=dtype, device=self.device)
        for index, spare in enumerate(self._spares):
            if spare.numel() == numel and spare.dtype == dtype:
                return self._spares.pop(index)
        self._free_spares()
        if self._pinned:
            return compat.pinned_empty(numel, dtype)
        return torch.empty(numel, dtype=dtype, device=self.device)

    def release(self, buffer: torch.Tensor) -> None:
        """Take back what ``empty`` gave. No stream may still be using it."""
        if buffer.numel():
            self._spares.append(buffer)

    def trim(self) -> None:
        """Free the spares. Call it at the end of a switch, when no variable refers to an old buffer any more."""
        self._free_spares()
        self._has_unpinned = False

    def _free_spares(self) -> None:
        while self._pinned and self._spares:
            compat.unpin(self._spares.pop())
            self._has_unpinned = True
        self._spares.clear()
        if self._has_unpinned:
            _empty_host_cache()


def _empty_host_cache() -> None:
    """torch keeps freed pinned blocks, by powers of two, so sets of ever new sizes would pin ever more memory."""
    if get_accelerator().device_name() != "cpu":
        # Older releases of torch have only the private name.
        (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()
