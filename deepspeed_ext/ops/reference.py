"""The kernels in plain torch. They are the specification, and the fallback for any dtype and device.

The functions take the arguments of the torch ops, and trust ``functional.py`` to have checked them. Pass ``totals`` on
the host, where they read it. They work on views, since an index or a mask can be larger than the buffer itself.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from deepspeed_ext.ops.strided import offsets_at

_CHUNK = 1 << 20  # bounds the indices
_ROUNDING_CHUNK_HOST = 1 << 16  # its temporaries stay in the cache

# SplitMix64's constants, written as signed. Products of int64 wrap around.
_INCREMENT, _FIRST_FACTOR, _SECOND_FACTOR = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def mask(buffer: torch.Tensor, totals: torch.Tensor) -> None:
    gaps, _ = _split(buffer, totals)
    torch._foreach_zero_(gaps)


def gather(buffer: torch.Tensor, totals: torch.Tensor, packed: torch.Tensor) -> None:
    if runs := _split(buffer, totals)[1]:
        torch._foreach_copy_(packed.split_with_sizes([run.numel() for run in runs]), runs)


def scatter(packed: torch.Tensor, totals: torch.Tensor, buffer: torch.Tensor) -> None:
    if runs := _split(buffer, totals)[1]:
        torch._foreach_copy_(runs, packed.split_with_sizes([run.numel() for run in runs]))


def round(packed: torch.Tensor, totals: torch.Tensor, buffer: torch.Tensor, key: int) -> None:
    kept, skipped = totals.to(buffer.device)[:, 1:]

    def offsets(start: int, stop: int) -> torch.Tensor:
        positions = torch.arange(start, stop, device=buffer.device)
        return positions + skipped[torch.searchsorted(kept, positions, right=True)]

    _round_at(offsets, packed, buffer, key)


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


def round_strided(
    packed: torch.Tensor, entries: torch.Tensor, units: int, width: int, first: int, buffer: torch.Tensor, key: int
) -> None:
    origin = offsets_at(entries, units, width, first, 1)

    def offsets(start: int, stop: int) -> torch.Tensor:
        return offsets_at(entries, units, width, first + start, stop - start) - origin

    _round_at(offsets, packed, buffer, key)


def _round_at(
    offsets: Callable[[int, int], torch.Tensor], packed: torch.Tensor, buffer: torch.Tensor, key: int
) -> None:
    size = _ROUNDING_CHUNK_HOST if buffer.is_cpu else _CHUNK
    for start in range(0, len(packed), size):
        values = packed[start : start + size]
        places = offsets(start, start + len(values))
        buffer.index_copy_(0, places, round_stochastically(values, buffer.dtype, uniform_noise(key, places)))


def round_stochastically(values: torch.Tensor, dtype: torch.dtype, noise: torch.Tensor) -> torch.Tensor:
    """Each value becomes one of its two neighbours in ``dtype``, so that its expectation is the value itself."""
    nearest = values.to(dtype)
    error = values - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, float("inf")).copysign(error.to(dtype)))
    # Where either is not finite the comparison is false, and the nearest stays.
    return torch.where(noise < error / (other.float() - nearest.float()), other, nearest)


def uniform_noise(key: int, places: torch.Tensor) -> torch.Tensor:
    """In [0, 1), by SplitMix64's mixing."""
    mixed = places * _INCREMENT + key
    mixed = (mixed ^ _shift_right(mixed, 30)) * _FIRST_FACTOR
    mixed = (mixed ^ _shift_right(mixed, 27)) * _SECOND_FACTOR
    return _shift_right(mixed, 40).float() / (1 << 24)


def shifted_key(key: int, places: int) -> int:
    """The key that gives place 0 the noise that ``key`` gives this many places further on."""
    return (key + places * _INCREMENT + 2**63) % 2**64 - 2**63


def _shift_right(values: torch.Tensor, bits: int) -> torch.Tensor:
    return (values >> bits) & ((1 << 64 - bits) - 1)


def _pieces(
    buffer: torch.Tensor, chosen: torch.Tensor, units: int, width: int, first: int, packed: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Yields a view of the buffer, indices along its dimension 1, and the view of ``packed`` that they stand for.

    Periods are counted from the buffer's first element, wherever in its own that lies. So the host need not read the
    table, for which it would have to wait.
    """
    grain = math.gcd(width, first, len(packed))  # the elements that always move together
    width, first = width // grain, first // grain
    buffer, packed = (flat[: len(flat) // grain * grain].view(-1, grain) for flat in (buffer, packed))
    size, origin = len(chosen) * width, offsets_at(chosen, units, width, first, 1)
    periods = max(len(packed) - 1, 0) // size  # the buffer may lack the end of its last
    end = periods * units * width
    views = [(buffer[None, end:], packed[None, periods * size :])]
    if periods:
        views.append((buffer[:end].view(periods, -1, grain), packed[: periods * size].view(periods, size, grain)))
    for whole, part in views:
        for start, stop in _chunks((0, part.shape[1])):
            yield whole, offsets_at(chosen, units, width, first + start, stop - start) - origin, part[:, start:stop]


def _chunks(*ranges: tuple[int, int]) -> Iterator[tuple[int, int]]:
    return ((low, min(low + _CHUNK, stop)) for start, stop in ranges for low in range(start, stop, _CHUNK))


def _split(buffer: torch.Tensor, totals: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Cuts the buffer into its n + 1 gaps and its n runs."""
    sizes = np.diff(totals.numpy(force=True))[::-1].T.ravel().tolist()  # gap 0, run 0, gap 1, ...
    pieces = list(buffer.split_with_sizes([*sizes, buffer.numel() - sum(sizes)]))
    return pieces[0::2], pieces[1::2]
