"""Finds the arrays on a device that are as they were at the last save, without copying them to the host."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from ...state.checksums import grid_sums
from ..format.array import Array
from ..format.dtypes import as_bytes
from ..format.schema import checksum

_PIECE_SIZE = 64 << 20  # bounds the device copy that a scattered part or another dtype needs
_BATCH_SIZE = 8 << 20

_Identity = tuple[str, torch.dtype, int]


class KnownChecksums:
    """Remembers each array's checksums, beside a digest of sums that the device can take by itself.

    A save needs the checksums of every array, to find it in an earlier checkpoint. If the sums have not changed,
    neither have the checksums. An array on the host is simply hashed, since summing it would read it once too.
    """

    def __init__(self) -> None:
        self._known: dict[_Identity, tuple[str, list[str]]] = {}
        self._seen: set[_Identity] = set()

    def fill_in(self, arrays: Iterable[Array]) -> None:
        on_device = (array for array in arrays if array.count and array.device.type != "cpu")
        for array, digest in _digests(on_device):
            identity = (array.key, array.dtype, array.count)
            before, checksums = self._known.get(identity, ("", []))
            if before == digest:
                array.assume_checksums(checksums)
            self._known[identity] = digest, array.checksums
            self._seen.add(identity)

    def end_save(self) -> None:
        """Forget the arrays that this save did not have."""
        self._known = {identity: self._known[identity] for identity in self._seen}
        self._seen = set()


def _digests(arrays: Iterable[Array]) -> Iterator[tuple[Array, str]]:
    """Copies the sums of many arrays to the host together, so that the host seldom waits for the device."""
    batch: dict[Array, torch.Tensor] = {}
    size = 0
    for array in arrays:
        batch[array] = torch.cat([sums for piece in array.pieces(_PIECE_SIZE) for sums in grid_sums(piece)])
        size += len(batch[array])
        if size >= _BATCH_SIZE:
            yield from _on_host(batch)
            batch, size = {}, 0
    yield from _on_host(batch) if batch else ()


def _on_host(batch: dict[Array, torch.Tensor]) -> Iterator[tuple[Array, str]]:
    on_host = torch.cat(list(batch.values())).cpu().split([len(sums) for sums in batch.values()])
    return zip(batch, (checksum(as_bytes(sums)) for sums in on_host), strict=True)
