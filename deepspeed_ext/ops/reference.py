"""The kernels in plain torch. They are the specification, and the fallback for any dtype and device.

The functions take the arguments of the torch ops, and trust ``functional.py`` to have checked them. Pass ``totals`` on
the host, where they read it. They work on views, since an index or a mask can be larger than the buffer itself.
"""

import numpy as np
import torch


def mask(buffer: torch.Tensor, totals: torch.Tensor) -> None:
    gaps, _ = _split(buffer, totals)
    torch._foreach_zero_(gaps)


def gather(buffer: torch.Tensor, totals: torch.Tensor, packed: torch.Tensor) -> None:
    if runs := _split(buffer, totals)[1]:
        torch._foreach_copy_(packed.split_with_sizes([run.numel() for run in runs]), runs)


def scatter(packed: torch.Tensor, totals: torch.Tensor, buffer: torch.Tensor) -> None:
    if runs := _split(buffer, totals)[1]:
        torch._foreach_copy_(runs, packed.split_with_sizes([run.numel() for run in runs]))


def _split(buffer: torch.Tensor, totals: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Cuts the buffer into its n + 1 gaps and its n runs."""
    sizes = np.diff(totals.numpy(force=True))[::-1].T.ravel().tolist()  # gap 0, run 0, gap 1, ...
    pieces = list(buffer.split_with_sizes([*sizes, buffer.numel() - sum(sizes)]))
    return pieces[0::2], pieces[1::2]
