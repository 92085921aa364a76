"""Stochastic rounding of masters that are about to be dropped.

The noise for an element is a hash of the tensor's name, the step and the element's place in the whole tensor. So it
needs no generator state, and is the same on any world size and after a resume.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import numpy as np
import torch

from .. import ops
from .cohort import Cohort, Piece
from .shard import unpack

# Bounds the temporaries to a few megabytes, or some tens of them on a device, where launches cost more.
_CHUNK_HOST = 1 << 16
_CHUNK_DEVICE = 1 << 20


def round_into_weights(cohort: Cohort, part: Piece, step: int) -> None:
    """Write ``part``, some rows of one of the cohort's pieces, to the weights."""
    shard, master = part.shard, cohort.master
    key = int.from_bytes(hashlib.blake2b(f"{shard.name}:{step}".encode(), digest_size=7).digest(), "little")
    in_shard, in_master = part.table.runs, cohort.pieces[shard].locate(part)
    for which, skipped, lengths in _chunks(in_shard[:, 1], _CHUNK_HOST if master.is_cpu else _CHUNK_DEVICE):
        values, offsets = master.new_empty(int(lengths.sum())), in_shard[which, 0] + skipped
        ops.gather(master, ops.RunTable(np.stack([in_master[which, 0] + skipped, lengths], axis=1)), values)
        # An element's place is its position in the chunk plus a shift that is the same throughout a run.
        shifts, counts = (
            torch.from_numpy(a).to(master.device) for a in (offsets - lengths.cumsum() + lengths, lengths)
        )
        places = torch.arange(shard.start, shard.start + len(values), device=master.device)
        places += shifts if len(shifts) == 1 else shifts.repeat_interleave(counts, output_size=len(values))
        rounded = round_stochastically(values, shard.weights.dtype, uniform_noise(key, places))
        unpack(rounded, ops.RunTable(np.stack([offsets, lengths], axis=1)), shard.weights)


def round_stochastically(values: torch.Tensor, dtype: torch.dtype, noise: torch.Tensor) -> torch.Tensor:
    """Each value becomes one of its two neighbours in ``dtype``, so that its expectation is the value itself."""
    nearest = values.to(dtype)
    error = values - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, float("inf")).copysign(error.to(dtype)))
    # Where either is not finite the comparison is false, and the nearest stays.
    return torch.where(noise < error / (other.float() - nearest.float()), other, nearest)


def uniform_noise(key: int, places: torch.Tensor) -> torch.Tensor:
    """In [0, 1), by SplitMix64's mixing. Its constants are written as signed, and int64 products wrap around."""
    mixed = places * -0x61C8864680B583EB + key
    mixed = (mixed ^ _shift_right(mixed, 30)) * -0x40A7B892E31B1A47
    mixed = (mixed ^ _shift_right(mixed, 27)) * -0x6B2FB644ECCEEE15
    return _shift_right(mixed, 40).float() / (1 << 24)


def _shift_right(values: torch.Tensor, bits: int) -> torch.Tensor:
    return (values >> bits) & ((1 << 64 - bits) - 1)


def _chunks(lengths: np.ndarray, size: int) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Cut runs into chunks of ``size`` elements: which runs, how much of each came before, and how much is taken."""
    ends = lengths.cumsum()
    starts = ends - lengths
    for low in range(0, int(lengths.sum()), size):
        which = slice(np.searchsorted(ends, low, side="right"), np.searchsorted(starts, low + size))
        first = np.maximum(starts[which], low)
        yield which, first - starts[which], np.minimum(ends[which], low + size) - first
