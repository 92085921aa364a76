"""Which weights are still the base model's. It is judged by content, since an edit need leave no other trace."""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch

from ...checkpoint.dtypes import SAFETENSORS_NAMES
from ...checkpoint.fingerprint import partial_fingerprint
from ...checkpoint.schema import checksum
from ...checkpoint.writer import Array
from ..shard import Shard


class BaseRecord:
    """Speaks for this rank's shards alone."""

    def __init__(self) -> None:
        # Not by name, which changes when an adapter wraps the module; and weakly, since a module can be removed.
        self._digests: WeakKeyDictionary[Shard, str] = WeakKeyDictionary()
        self._fingerprints: WeakKeyDictionary[Shard, int] = WeakKeyDictionary()

    def adopt(self, shards: Iterable[Shard]) -> None:
        """These hold the base model's weights now."""
        for shard in shards:
            self.forget(shard)
            if shard.weights.dtype in SAFETENSORS_NAMES:  # a save names any other; training can do without
                self._digests[shard] = _digest(Array.of(shard.name, _unpadded(shard)))

    def forget(self, shard: Shard) -> None:
        self._digests.pop(shard, None)
        self._fingerprints.pop(shard, None)

    def holds(self, shard: Shard, arrays: list[Array]) -> bool:
        """``arrays`` are what a save makes of the shard; their checksums are needed anyway, and used if they fit."""
        if shard not in self._digests:
            return False
        exact = len(arrays) == 1 and arrays[0].dtype == shard.weights.dtype
        return _digest(arrays[0] if exact else Array.of(shard.name, _unpadded(shard))) == self._digests[shard]

    def fingerprint(self, shard: Shard) -> int:
        """This rank's share, for a shard that ``holds`` has just vouched for."""
        if shard not in self._fingerprints:
            self._fingerprints[shard] = shard_fingerprint(shard, shard.weights.dtype)
        return self._fingerprints[shard]


def shard_fingerprint(shard: Shard, dtype: torch.dtype) -> int:
    return partial_fingerprint(_unpadded(shard), shard.start, dtype)


def _unpadded(shard: Shard) -> torch.Tensor:
    return shard.weights.detach()[: shard.stop - shard.start]


def _digest(array: Array) -> str:
    return checksum("".join([str(array.dtype), *array.checksums]).encode())
