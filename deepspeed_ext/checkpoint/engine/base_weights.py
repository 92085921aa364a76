"""Tracks which weights are still the base model's. Their content decides, since an edit may leave no other trace."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch

from ...state.shard import Shard
from ..format.array import Array
from ..format.fingerprint import partial_fingerprint
from ..format.schema import checksum
from .arrays import unpadded

# The digest is kept on the parameter, so that an edit made under one engine is not the next engine's base.
_DIGEST = "_deepspeed_ext_base_digest"


class BaseWeightTracker:
    """Checks only this rank's shards; the caller combines the ranks' answers."""

    def __init__(self) -> None:
        # The keys are not names, which change when an adapter wraps a module. They are weak, since modules can go.
        self._fingerprints: WeakKeyDictionary[Shard, int] = WeakKeyDictionary()

    def begin(self, shard: Shard) -> None:
        """Takes the shard for the base model's, unless an earlier engine has recorded its content."""
        if _DIGEST not in vars(shard.param):
            self.adopt(shard)

    def adopt(self, shard: Shard, checksums: list[str] | None = None) -> None:
        """Records the shard's content as the base model's. Giving the checksums of its blocks saves a pass over it."""
        self.forget(shard)
        vars(shard.param)[_DIGEST] = _digest(shard, checksums)

    def forget(self, shard: Shard) -> None:
        vars(shard.param).pop(_DIGEST, None)
        self._fingerprints.pop(shard, None)

    def holds(self, shard: Shard, array: Array) -> bool:
        """Whether the shard is the base model's. ``array`` is all of it in its own dtype; a save hashes that anyway."""
        return _DIGEST in vars(shard.param) and _digest(shard, array.checksums) == vars(shard.param)[_DIGEST]

    def fingerprint(self, shard: Shard) -> int:
        """Returns this rank's share of the fingerprint. Call it only after ``holds`` has returned true."""
        if shard not in self._fingerprints:
            self._fingerprints[shard] = shard_fingerprint(shard, shard.weights.dtype)
        return self._fingerprints[shard]


def shard_fingerprint(shard: Shard, dtype: torch.dtype) -> int:
    return partial_fingerprint(unpadded(shard), shard.start, dtype)


def _digest(shard: Shard, checksums: list[str] | None) -> str:
    if checksums is None:
        checksums = Array.of(shard.name, unpadded(shard)).checksums
    return checksum("".join([str(shard.weights.dtype), *checksums]).encode())
