"""Stochastic rounding of masters that are about to be dropped.

The noise for an element is a hash of the tensor's name, the step and the element's place in the whole tensor. So it
needs no generator state, and is the same on any world size and after a resume.
"""

from __future__ import annotations

import hashlib

import torch

from .. import ops
from .cohort import Cohort, Piece
from .tables import unpack

# Bounds the temporaries to a few megabytes, or some tens of them on a device, where launches cost more.
_CHUNK_HOST = 1 << 16
_CHUNK_DEVICE = 1 << 20


def round_into_weights(cohort: Cohort, piece: Piece, step: int) -> None:
    """Write ``piece``, a subset of one of the cohort's pieces, to the weights."""
    shard, around = piece.shard, cohort.pieces[piece.shard]
    key = int.from_bytes(hashlib.blake2b(f"{shard.name}:{step}".encode(), digest_size=7).digest(), "little")
    master, in_master = around.of(cohort.master), around.locate(piece.part)
    size = _CHUNK_HOST if master.is_cpu else _CHUNK_DEVICE
    for start in range(0, piece.table.numel, size):
        stop = min(start + size, piece.table.numel)
        in_shard, values = piece.table.cut(start, stop), master.new_empty(stop - start)
        ops.gather(master, in_master.cut(start, stop), values)
        noise = uniform_noise(key, in_shard.offsets(master.device).add_(shard.start))
        unpack(round_stochastically(values, shard.weights.dtype, noise), in_shard, shard.weights)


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
