"""The kernels in plain torch. They are the specification, and the fallback for any dtype and device.

They take the arguments of the torch ops, but ``totals`` is best left on the host, where it is read. They work on
views, since an index or a mask over a flat buffer can be larger than the buffer.
"""

import numpy as np
import torch

from deepspeed_ext.ops.errors import RunTableError


def mask(buffer: torch.Tensor, totals: torch.Tensor) -> None:
    gaps, _ = _split(buffer, totals)
    torch._foreach_zero_(gaps)


def gather(buffer: torch.Tensor, totals: torch.Tensor, packed: torch.Tensor) -> None:
    _, runs = _split(buffer, totals)
    if pieces := _split_like(packed, runs):
        torch._foreach_copy_(pieces, runs)


def scatter(packed: torch.Tensor, totals: torch.Tensor, buffer: torch.Tensor) -> None:
    _, runs = _split(buffer, totals)
    if pieces := _split_like(packed, runs):
        torch._foreach_copy_(runs, pieces)


def _split(buffer: torch.Tensor, totals: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Cut the buffer into its n + 1 gaps and its n runs."""
    if totals.dtype != torch.int64 or totals.dim() != 2 or totals.size(0) != 2 or totals.size(1) == 0:
        raise RunTableError("The run table must be an int64 tensor of shape (2, runs + 1).")
    host = totals.numpy(force=True)
    last_gap = buffer.numel() - sum(host[:, -1].tolist())
    if host[:, 0].any() or (host[:, 1:] < host[:, :-1]).any() or last_gap < 0:
        raise RunTableError("The run table is out of order or does not fit the tensors.")
    sizes = np.diff(host)[::-1].T.ravel().tolist()  # gap 0, run 0, gap 1, ...
    pieces = list(buffer.split_with_sizes([*sizes, last_gap]))
    return pieces[0::2], pieces[1::2]


def _split_like(packed: torch.Tensor, runs: list[torch.Tensor]) -> list[torch.Tensor]:
    lengths = [run.numel() for run in runs]
    if sum(lengths) != packed.numel():
        raise RunTableError(f"The run table holds {sum(lengths)} elements, but the packed tensor {packed.numel()}.")
    return list(packed.split_with_sizes(lengths))
