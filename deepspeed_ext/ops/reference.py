"""The kernels in plain torch. They are the specification, and the fallback for any dtype and device.

The functions take the arguments of the torch ops, and trust ``functional.py`` to have checked them. Pass ``totals`` on
the host, where they read it. They work on views, since an index or a mask can be larger than the buffer itself.
"""

from collections.abc import Iterator

import numpy as np
import torch

from deepspeed_ext.ops.strided import offsets_at

_CHUNK = 1 << 20  # bounds the indices for a partial period


def mask(buffer: torch.Tensor, totals: torch.Tensor) -> None:
    gaps, _ = _split(buffer, totals)
    torch._foreach_zero_(gaps)


def gather(buffer: torch.Tensor, totals: torch.Tensor, packed: torch.Tensor) -> None:
    if runs := _split(buffer, totals)[1]:
        torch._foreach_copy_(packed.split_with_sizes([run.numel() for run in runs]), runs)


def scatter(packed: torch.Tensor, totals: torch.Tensor, buffer: torch.Tensor) -> None:
    if runs := _split(buffer, totals)[1]:
        torch._foreach_copy_(runs, packed.split_with_sizes([run.numel() for run in runs]))


def mask_strided(buffer: torch.Tensor, entries: torch.Tensor, units: int, width: int, first: int) -> None:
    frozen, size = entries == 0, units * width
    head = min(-first % size, len(buffer))
    tail = head + (len(buffer) - head) // size * size
    buffer[head:tail].view(-1, units, width).masked_fill_(frozen.view(units, 1), 0)
    for start, stop in _chunks((0, head), (tail, len(buffer))):
        positions = torch.arange(first + start, first + stop, device=buffer.device)
        buffer[start:stop].masked_fill_(frozen[positions // width % units], 0)


def gather_strided(
    buffer: torch.Tensor, entries: torch.Tensor, units: int, width: int, first: int, packed: torch.Tensor
) -> None:
    for source, indices, target in _pieces(buffer, entries, units, width, first, packed):
        target.copy_(source.index_select(1, indices))


def scatter_strided(
    packed: torch.Tensor, entries: torch.Tensor, units: int, width: int, first: int, buffer: torch.Tensor
) -> None:
    for target, indices, source in _pieces(buffer, entries, units, width, first, packed):
        target.index_copy_(1, indices, source.to(target.dtype))


def _pieces(
    buffer: torch.Tensor, chosen: torch.Tensor, units: int, width: int, first: int, packed: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Yields a view of the buffer, indices along its dimension 1, and the view of ``packed`` that they stand for."""
    size, origin = len(chosen) * width, offsets_at(chosen, units, width, first, 1)
    # The buffer lacks the start of its first period, and may lack the end of its last.
    head = min(size - first, len(packed))
    periods = max((len(packed) - head - 1) // size, 0)
    tail = head + periods * size
    if periods:
        whole = buffer[units * width - int(origin) :][: periods * units * width].view(periods, units, width)
        yield whole, chosen.long(), packed[head:tail].view(periods, len(chosen), width)
    for start, stop in _chunks((0, head), (tail, len(packed))):
        offsets = offsets_at(chosen, units, width, first + start, stop - start) - origin
        yield buffer[None], offsets, packed[None, start:stop]


def _chunks(*ranges: tuple[int, int]) -> Iterator[tuple[int, int]]:
    return ((low, min(low + _CHUNK, stop)) for start, stop in ranges for low in range(start, stop, _CHUNK))


def _split(buffer: torch.Tensor, totals: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Cuts the buffer into its n + 1 gaps and its n runs."""
    sizes = np.diff(totals.numpy(force=True))[::-1].T.ravel().tolist()  # gap 0, run 0, gap 1, ...
    pieces = list(buffer.split_with_sizes([*sizes, buffer.numel() - sum(sizes)]))
    return pieces[0::2], pieces[1::2]
