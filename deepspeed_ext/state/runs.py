"""Copying runs between tensors that may be on different devices. See Note [Vocabulary]."""

from __future__ import annotations

import numpy as np
import torch

from .. import ops


def pack(buffer: torch.Tensor, table: ops.RunTable, packed: torch.Tensor) -> None:
    """``ops.gather`` between any two devices. Only the runs cross, in the buffer's dtype."""
    if buffer.device == packed.device:
        ops.gather(buffer, table, packed)
    else:
        staged = buffer.new_empty(table.numel)
        ops.gather(buffer, table, staged)
        packed.copy_(staged.to(packed.device))


def unpack(packed: torch.Tensor, table: ops.RunTable, buffer: torch.Tensor) -> None:
    """``ops.scatter`` between any two devices. Synchronize before ``packed`` is written again on the host."""
    # A copy towards the host must block, because the scatter reads it at once.
    ops.scatter(packed.to(buffer.device, non_blocking=buffer.device.type != "cpu"), table, buffer)


def cut_runs(runs: np.ndarray, ends: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The parts of the runs that hold packed elements ``start`` to ``stop``. ``ends`` sums up the runs' lengths."""
    first, last = np.searchsorted(ends, [start, stop - 1], side="right")
    parts = runs[first : last + 1].copy()
    skipped = start - (ends[first] - parts[0, 1])
    parts[0] += (skipped, -skipped)
    parts[-1, 1] -= ends[last] - stop
    return parts
