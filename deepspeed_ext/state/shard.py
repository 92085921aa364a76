"""This rank's part of one ZeRO-3 parameter."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from .. import ops
from ..selection import Rows, TensorInfo


class Shard:
    def __init__(self, info: TensorInfo, param: Any) -> None:
        self.info = info
        self.param = param
        """An ``nn.Parameter`` with the attributes that ZeRO adds."""
        self.id: int = self.param.ds_id
        self.size: int = self.param.partition_numel()
        """Elements with padding; the same on every rank."""
        self.start: int = self.size * self.param.ds_zero_partition_rank
        self.stop: int = max(self.start, min(self.start + self.size, self.param.ds_numel))
        self._whole = ops.RunTable([(0, self.stop - self.start)])
        self._seen_version = -1

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def weights(self) -> torch.Tensor:
        return self.param.ds_tensor

    @property
    def edited(self) -> bool:
        """Whether someone else has written to the weights, as ``GatheredParameters`` does, since ``mark_seen``."""
        return self.weights._version != self._seen_version

    def mark_seen(self) -> None:
        self._seen_version = self.weights._version

    def table(self, rows: Rows) -> ops.RunTable:
        if rows == self.info.all_rows:
            return self._whole
        return ops.RunTable(rows.runs(self.info.row_size, self.start, self.stop))

    def cut(self, full: torch.Tensor) -> torch.Tensor:
        """This rank's part of a whole tensor, padded like the shard."""
        return torch.nn.functional.pad(full.reshape(-1)[self.start : self.stop], (0, self.size - self._whole.numel))

    def forget_copies(self) -> None:
        """Drop the gathered copy and hpZ's secondary shard, which new weights make stale. Call it on every rank."""
        if self.param.ds_status == ZeroParamStatus.AVAILABLE and not self.param.ds_active_sub_modules:
            self.param.partition()
        self.param.ds_secondary_tensor = None


@torch.inference_mode(False)
def set_flag(param: torch.Tensor, requires_grad: bool) -> None:
    if param.requires_grad != requires_grad:
        if param.is_inference():  # ZeRO gathered or released it during an evaluation under inference_mode
            param.data = param.data.clone()
        param.requires_grad_(requires_grad)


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
