"""Tracks which weights are still the base model's. Their content decides, since an edit may leave no other trace.

Note [Remainders]
    If only some rows or columns of a tensor may change, the others are its *remainder*. The tracker records the
    remainder's fingerprint before anything trains. Fingerprints add up, so when more of the tensor may change, only
    that part is read, and subtracted. A rank holds just one term of the sum, and after a load rank 0 holds all of it.
"""

from __future__ import annotations

from contextlib import suppress
from weakref import WeakKeyDictionary

import torch

from ... import ops
from ...selection import Part
from ...state.shard import Shard
from ...state.tables import table_of
from ..format.array import Array
from ..format.fingerprint import MODULUS, partial_fingerprint
from ..format.schema import checksum
from .arrays import unpadded

# The digest is kept on the parameter, so that an edit made under one engine is not the next engine's base.
_DIGEST = "_deepspeed_ext_base_digest"
_CHUNK = 1 << 22


class BaseWeightTracker:
    """Checks only this rank's shards; the caller combines the ranks' answers."""

    def __init__(self) -> None:
        # The keys are not names, which change when an adapter wraps a module. They are weak, since modules can go.
        self._fingerprints: WeakKeyDictionary[Shard, int] = WeakKeyDictionary()
        self._remainders: WeakKeyDictionary[Shard, tuple[Part, int]] = WeakKeyDictionary()
        """The part that may change, and this rank's term for the remainder. See Note [Remainders]."""

    def begin(self, shard: Shard, changeable: Part | None = None) -> None:
        """Takes the shard outside ``changeable`` for the base model's, unless an earlier engine has recorded it."""
        is_recorded = _DIGEST in vars(shard.param)
        if changeable is None:
            if not is_recorded:
                self.adopt(shard)
        elif is_recorded or changeable.is_whole:
            self.follow(shard, changeable)
        else:
            self.adopt_remainder(shard, changeable, remainder_fingerprint(shard, changeable))

    def adopt(self, shard: Shard, checksums: list[str] | None = None) -> None:
        """Records the shard's content as the base model's. Giving the checksums of its blocks saves a pass over it."""
        self.forget(shard)
        vars(shard.param)[_DIGEST] = _digest(shard, checksums)

    def forget(self, shard: Shard) -> None:
        vars(shard.param).pop(_DIGEST, None)
        self._fingerprints.pop(shard, None)
        self._remainders.pop(shard, None)

    def follow(self, shard: Shard, changeable: Part) -> None:
        """From now on this part may change, which includes any earlier one. Without a record, all is saved."""
        known = self._remainders.pop(shard, None)
        with suppress(torch.OutOfMemoryError):  # the ranks have already confirmed the switch
            if changeable.is_whole:
                return
            if known:
                taken = shard_fingerprint(shard, shard.weights.dtype, changeable - known[0])
                self._remainders[shard] = changeable, (known[1] - taken) % MODULUS
            elif self.holds(shard, Array.of(shard.name, unpadded(shard))):
                self._remainders[shard] = changeable, remainder_fingerprint(shard, changeable)

    def adopt_remainder(self, shard: Shard, changeable: Part, term: int) -> None:
        self._remainders[shard] = changeable, term

    def recorded_remainder(self, shard: Shard) -> int | None:
        known = self._remainders.get(shard)
        return known and known[1]

    def holds(self, shard: Shard, array: Array) -> bool:
        """Whether the shard is the base model's. ``array`` is all of it in its own dtype; a save hashes that anyway."""
        return _DIGEST in vars(shard.param) and _digest(shard, array.checksums) == vars(shard.param)[_DIGEST]

    def fingerprint(self, shard: Shard) -> int:
        """Returns this rank's share of the fingerprint. Call it only after ``holds`` has returned true."""
        if shard not in self._fingerprints:
            self._fingerprints[shard] = shard_fingerprint(shard, shard.weights.dtype)
        return self._fingerprints[shard]


def shard_fingerprint(shard: Shard, dtype: torch.dtype, part: Part | None = None) -> int:
    """This rank's term of the fingerprint of the tensor, with zeros outside ``part`` if that is given."""
    flat = unpadded(shard)
    if part is None or part.is_whole:
        return partial_fingerprint(flat, shard.start, dtype)
    table, total = shard.table(part), 0
    for start in range(table.begin, table.end, _CHUNK):
        chunk, first = flat[start : min(start + _CHUNK, table.end)], shard.start + start
        if (inside := table_of(part, first, first + len(chunk))).numel:
            ops.mask(chunk := chunk.to(dtype, copy=True), inside)
            total += partial_fingerprint(chunk, first, dtype)
    return total % MODULUS


def remainder_fingerprint(shard: Shard, changeable: Part) -> int:
    return shard_fingerprint(shard, shard.weights.dtype, shard.info.whole - changeable)


def _digest(shard: Shard, checksums: list[str] | None) -> str:
    if checksums is None:
        checksums = Array.of(shard.name, unpadded(shard)).checksums
    return checksum("".join([str(shard.weights.dtype), *checksums]).encode())
