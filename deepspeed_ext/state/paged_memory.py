"""Uses the pages of bitsandbytes' paged optimizers again. That library never frees one, whatever state is dropped."""

from __future__ import annotations

import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

_unused: dict[tuple[int, torch.device], list[torch.Tensor]] = defaultdict(list)
"""By size and device. The sizes are powers of two, which costs nothing, since a page exists only once it is touched."""


@contextmanager
def reusing_pages(optimizer: Optimizer) -> Iterator[None]:
    """Goes around a call of ``step``, in which such an optimizer allocates its state."""
    library: Any = sys.modules.get("bitsandbytes.functional")
    if library is None or not getattr(optimizer, "is_paged", False):
        yield
        return
    allocate, listed = library.get_paged, library.GlobalPageManager.get_instance().paged_tensors
    library.get_paged, count = partial(_get_paged, allocate), len(listed)
    try:
        yield
    finally:
        library.get_paged = allocate
        del listed[count:]  # the list would keep every tensor alive


def _get_paged(allocate: Callable[..., Any], *shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    capacity = 1 << (size - 1).bit_length()
    unused = _unused[capacity, device]
    pages: Any = unused.pop() if unused else allocate(capacity, dtype=torch.uint8, device=device)
    # The tensor's storage holds the only reference to this array, which so lives as long as any view of the tensor.
    array = pages.numpy()[:size]
    weakref.finalize(array, unused.append, pages)
    tensor = torch.frombuffer(array, dtype=dtype).view(shape)
    vars(tensor).update(vars(pages))  # they mark it as paged
    return tensor
