"""Tensor data on its way to a file."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from .dtypes import as_bytes
from .schema import BLOCK_SIZE, checksum

# At most this many bytes of an array are packed, converted or copied off the device at a time.
_WINDOW_SIZE = 8 * BLOCK_SIZE


class Array:
    """This rank's slice of an array, with its checksums. The values must not change while the object is in use."""

    __slots__ = ("_checksums", "count", "device", "dtype", "fetch", "key", "nbytes")

    def __init__(
        self, key: str, dtype: torch.dtype, count: int, device: torch.device, fetch: Callable[[int, int], torch.Tensor]
    ) -> None:
        """``fetch`` returns the elements from a start to a stop: contiguous, in ``dtype`` and on ``device``."""
        self.key, self.dtype, self.count, self.device, self.fetch = key, dtype, count, device, fetch
        self.nbytes = count * dtype.itemsize
        self._checksums: list[str] | None = None

    @classmethod
    def of(cls, key: str, tensor: torch.Tensor) -> Array:
        flat, count = tensor.detach().contiguous().flatten(), tensor.numel()
        return cls(
            key, flat.dtype, count, flat.device, lambda start, stop: flat if stop - start == count else flat[start:stop]
        )

    def pieces(self, size: int) -> Iterator[torch.Tensor]:
        """Yields the elements where they are, at most ``size`` bytes at a time."""
        step = size // self.dtype.itemsize
        for start in range(0, self.count, step):
            yield self.fetch(start, min(start + step, self.count))

    def windows(self) -> Iterator[memoryview]:
        """Yields the bytes in pieces. Each piece is valid only until the next is requested."""
        staging = None
        for values in self.pieces(_WINDOW_SIZE):
            if not values.is_cpu:
                if staging is None:
                    # The size is fixed, so that torch's cache of pinned memory reuses the same pages for every array.
                    size = _WINDOW_SIZE // self.dtype.itemsize
                    staging = torch.empty(size, dtype=self.dtype, device="cpu", pin_memory=values.is_cuda)
                values = staging[: len(values)].copy_(values)
            yield as_bytes(values)

    def assume_checksums(self, checksums: list[str]) -> None:
        """Skips the hashing, for a caller that knows that the values have not changed since an earlier save."""
        self._checksums = checksums

    @property
    def checksums(self) -> list[str]:
        if self._checksums is None:
            self._checksums = [
                checksum(window[start : start + BLOCK_SIZE])
                for window in self.windows()
                for start in range(0, len(window), BLOCK_SIZE)
            ]
        return self._checksums
