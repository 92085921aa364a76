"""Stochastic rounding of masters that are about to be dropped.

The noise for an element is a hash of the tensor's name, the step and the element's place in the whole tensor. So it
needs no generator state, and is the same on any world size and after a resume.
"""

from __future__ import annotations

import hashlib

from .. import ops
from .cohort import Cohort, Piece
from .tables import pack

# Bounds the copy of masters that are on another device, or do not lie side by side.
_CHUNK = 1 << 22


def round_into_weights(cohort: Cohort, piece: Piece, step: int) -> None:
    """Write ``piece``, a subset of one of the cohort's pieces, to the weights."""
    shard, around, weights = piece.shard, cohort.pieces[piece.shard], piece.shard.weights
    key = int.from_bytes(hashlib.blake2b(f"{shard.name}:{step}".encode(), digest_size=7).digest(), "little")
    master = around.of(cohort.master)
    if piece.part == around.part and master.device == weights.device:
        ops.scatter_rounded(master, piece.table, weights, key, shard.start)
        return
    in_master = around.locate(piece.part)
    for start in range(0, piece.table.numel, _CHUNK):
        stop = min(start + _CHUNK, piece.table.numel)
        pack(master, in_master.cut(start, stop), values := weights.new_empty(stop - start, dtype=master.dtype))
        ops.scatter_rounded(values, piece.table.cut(start, stop), weights, key, shard.start)
