"""Notices any write to a tensor by reading it once, with no copy.

A version counter would not do: a write through ``.data``, which is how code for moving averages works, leaves it as it
was.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping
from typing import Generic, TypeVar

import torch
import xxhash

K = TypeVar("K", bound=Hashable)

# A prime, so that a change with the period of a row does not fall into the same columns of the grid.
_COLUMNS = 1021


class Checksums(Generic[K]):
    """Owns one checksum for each key. The checksum of a tensor on a device stays there."""

    def __init__(self) -> None:
        self._recorded: dict[K, int | torch.Tensor] = {}

    def __contains__(self, key: K) -> bool:
        return key in self._recorded

    def record(self, key: K, tensor: torch.Tensor) -> None:
        self._recorded[key] = _hash(tensor) if tensor.is_cpu else torch.cat(grid_sums(tensor))

    def forget(self, key: K) -> None:
        self._recorded.pop(key, None)

    def keep_only(self, keys: Container[K]) -> None:
        self._recorded = {key: checksum for key, checksum in self._recorded.items() if key in keys}

    def changed(self, tensors: Mapping[K, torch.Tensor]) -> set[K]:
        """The keys whose tensors differ from what was recorded, or have no record."""
        changed, on_device = set(), {}
        for key, tensor in tensors.items():
            before = self._recorded.get(key)
            if isinstance(before, torch.Tensor) and not tensor.is_cpu:
                on_device[key] = (before, grid_sums(tensor))
            elif not (isinstance(before, int) and tensor.is_cpu and before == _hash(tensor)):
                changed.add(key)
        pairs = on_device.values()
        # Usually nothing has changed, and one wait for the device shows that.
        if pairs and not torch.equal(torch.cat([old for old, _ in pairs]), torch.cat([s for _, n in pairs for s in n])):
            changed.update(key for key, (old, new) in on_device.items() if not torch.equal(old, torch.cat(new)))
        return changed


def content_digest(tensor: torch.Tensor) -> str:
    """A digest of the tensor's bits that ranks can compare. For a tensor on a device, the host waits."""
    flat = tensor.detach().reshape(-1)
    if flat.is_cpu:
        return f"{_hash(_bytes(flat)):016x}"
    aligned = flat if flat.storage_offset() * flat.itemsize % 8 == 0 else flat.clone()
    parts = grid_sums(aligned)
    words = torch.cat([*parts, parts[0].new_zeros(-sum(map(len, parts)) % 8)]).view(torch.int64)
    del parts
    # Each word gets an odd factor of its own, so that only one number has to cross to the host.
    factors = torch.arange(len(words), device=words.device).mul_(2).add_(1).mul_(-0x61C8864680B583EB).pow_(3)
    return f"{int(words.mul_(factors).sum()) % 2**64:016x}"


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _hash(tensor: torch.Tensor) -> int:
    # NumPy has no bfloat16.
    return xxhash.xxh3_64_intdigest((_bytes(tensor) if tensor.itemsize < 4 else tensor.detach()).numpy().data)


def grid_sums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The row and column sums of the bytes as a grid of 64-bit integers, and the bytes that are left over.

    Integer sums are exact, so the result does not depend on their order. A change goes unseen only if it cancels in
    every row and in every column.
    """
    data = _bytes(tensor)
    start = -data.storage_offset() % 8
    stop = start + max(len(data) - start, 0) // (8 * _COLUMNS) * (8 * _COLUMNS)
    if stop == start:
        return [data]
    grid = data[start:stop].view(torch.int64).view(-1, _COLUMNS)
    return [data[:start], _bytes(grid.sum(0)), _bytes(grid.sum(1)), data[stop:]]
