"""Notices any write to a tensor by reading it.

A version counter would not do: a write through ``.data``, which is how code for moving averages works, leaves it as it
was. On a device, tensors of one shape are summed together, so that the launches follow the bytes and not the tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Generic, TypeVar

import torch
import xxhash
from deepspeed.accelerator import get_accelerator

from ..distributed.flags import Flag

K = TypeVar("K", bound=Hashable)

# A prime, so that a change with the period of a row does not fall into the same columns of the grid.
_COLUMNS = 1021
# Tensors are copied side by side, up to this size in all. One of over half of it keeps a GPU busy by itself.
_BATCH_BYTES = 1 << 26


class Comparison(Generic[K]):
    """Which tensors have changed. The host waits for the device's part of the answer only when it asks for the keys."""

    def __init__(self, changed: set[K], on_device: Sequence[K] = (), differ: Sequence[torch.Tensor] = ()) -> None:
        """``differ`` has a flag for each key of ``on_device``."""
        self._changed, self._on_device = changed, on_device
        self.anything: Flag = bool(changed)
        if on_device:
            flags = torch.cat(list(differ))
            self.anything = self.anything or flags.any()
            self._flags, self._arrived = flags.to("cpu", non_blocking=True), get_accelerator().Event()
            self._arrived.record()

    def changed(self) -> set[K]:
        if not self._on_device:
            return self._changed
        self._arrived.synchronize()
        return self._changed.union(compress(self._on_device, self._flags.tolist()))


class Checksums(Generic[K]):
    """Owns one checksum for each key. The checksum of a tensor on a device stays there."""

    def __init__(self) -> None:
        self._recorded: dict[K, int | torch.Tensor] = {}

    def __contains__(self, key: K) -> bool:
        return key in self._recorded

    def record(self, tensors: Mapping[K, torch.Tensor]) -> None:
        on_host, on_device = _by_place(tensors)
        self._recorded.update({key: _hash(tensor) for key, tensor in on_host.items()})
        for keys, sums in _sums_in_batches(on_device):
            self._recorded.update(zip(keys, sums, strict=True))

    def forget(self, key: K) -> None:
        self._recorded.pop(key, None)

    def keep_only(self, keys: Container[K]) -> None:
        self._recorded = {key: checksum for key, checksum in self._recorded.items() if key in keys}

    def compare(self, tensors: Mapping[K, torch.Tensor], also: Iterable[K] = ()) -> Comparison[K]:
        """A tensor that has no record counts as changed, and so do the keys in ``also``."""
        on_host, on_device = _by_place(tensors)
        changed = set(also)
        for key, tensor in on_host.items():
            before = self._recorded.get(key)
            if not (isinstance(before, int) and before == _hash(tensor)):
                changed.add(key)
        compared: list[K] = []
        differ = []
        for keys, sums in _sums_in_batches(on_device):
            rows, first = [], sums[0]
            for key in keys:
                row = self._recorded.get(key)
                if not (isinstance(row, torch.Tensor) and row.shape == first.shape):
                    changed.add(key)
                    row = first
                rows.append(row)
            compared += keys
            differ.append(torch.stack(rows).ne(sums).any(1))
        return Comparison(changed, compared, differ)


def _by_place(tensors: Mapping[K, torch.Tensor]) -> tuple[dict[K, torch.Tensor], dict[K, torch.Tensor]]:
    on_device = {key: tensor for key, tensor in tensors.items() if not tensor.is_cpu and tensor.numel()}
    return {key: tensor for key, tensor in tensors.items() if key not in on_device}, on_device


@torch.no_grad()
def _sums_in_batches(tensors: Mapping[K, torch.Tensor]) -> Iterator[tuple[list[K], torch.Tensor]]:
    """Yields keys, and a matrix with a row of bytes for each. A row does not depend on what else is in its batch."""
    alike: dict[tuple[torch.Size, torch.dtype], list[K]] = defaultdict(list)
    for key, tensor in tensors.items():
        alike[tensor.shape, tensor.dtype].append(key)
    for (shape, dtype), keys in alike.items():
        count = _BATCH_BYTES // (shape.numel() * dtype.itemsize)
        if count < 2:
            yield from (([key], torch.cat(grid_sums(tensors[key]))[None]) for key in keys)
            continue
        for batch in (keys[start : start + count] for start in range(0, len(keys), count)):
            yield batch, _sums_of_rows(torch.stack([tensors[key] for key in batch]).reshape(len(batch), -1))


def _sums_of_rows(matrix: torch.Tensor) -> torch.Tensor:
    """As ``grid_sums``, for each row. A short row gets a narrower grid, so that the sums are much smaller than it."""
    data = matrix.view(torch.uint8)
    columns = next((count for count in (_COLUMNS, 127, 13) if data.shape[1] >= 8 * 16 * count), None)
    if columns is None:
        return data
    stop = data.shape[1] // (8 * columns) * (8 * columns)
    aligned = data[:, :stop].clone(memory_format=torch.contiguous_format) if data.shape[1] % 8 else data[:, :stop]
    grids = aligned.view(torch.int64).unflatten(1, (-1, columns))
    return torch.cat([grids.sum(1).view(torch.uint8), grids.sum(2).view(torch.uint8), data[:, stop:]], 1)


def content_digest(tensor: torch.Tensor) -> str:
    """A digest of the tensor's bits that ranks can compare. For a tensor on a device, the host waits."""
    flat = tensor.detach().reshape(-1)
    if flat.is_cpu:
        return f"{_hash(flat):016x}"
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
    if not tensor.numel():
        return 0
    # NumPy has no bfloat16.
    return xxhash.xxh3_64_intdigest(
        (_bytes(tensor) if tensor.itemsize < 4 else tensor.detach().contiguous()).numpy().data
    )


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
