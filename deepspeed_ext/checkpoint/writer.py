"""Writes one rank's files, and hard-links those that an earlier checkpoint already has.

A file is named after the checksums of its content. So the data is hashed first, and a file of the same name in an
earlier checkpoint makes writing unnecessary.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError
from . import files
from .directory import INDEX
from .dtypes import SAFETENSORS_NAMES, as_bytes
from .schema import BLOCK_SIZE, CohortState, Entry, File, Index, checksum, to_json

# At most this many bytes of an array are packed, converted or copied off the device at a time.
_WINDOW_SIZE = 8 * BLOCK_SIZE
_REMEMBERED_CHECKPOINTS = 4


@dataclass(frozen=True, eq=False)
class Array:
    """This rank's slice of an array, with its checksums. The values must not change while the object is in use."""

    key: str
    dtype: torch.dtype
    count: int
    fetch: Callable[[int, int], torch.Tensor]
    """Returns the elements from a start to a stop. They are contiguous, in ``dtype``, and on any device."""

    @classmethod
    def of(cls, key: str, tensor: torch.Tensor) -> Array:
        flat = tensor.detach().contiguous().view(-1)
        return cls(key, flat.dtype, flat.numel(), lambda start, stop: flat[start:stop])

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def windows(self) -> Iterator[memoryview]:
        """Yields the bytes in pieces. Each piece is valid only until the next is requested."""
        step = _WINDOW_SIZE // self.dtype.itemsize
        staging = None
        for start in range(0, self.count, step):
            values = self.fetch(start, min(start + step, self.count))
            if values.device.type != "cpu":
                if staging is None:
                    # The size is fixed, so that torch's cache of pinned memory reuses the same pages for every array.
                    staging = torch.empty(step, dtype=self.dtype, device="cpu", pin_memory=values.is_cuda)
                values = staging[: len(values)].copy_(values)
            yield as_bytes(values)

    @cached_property
    def checksums(self) -> list[str]:
        return [
            checksum(window[start : start + BLOCK_SIZE])
            for window in self.windows()
            for start in range(0, len(window), BLOCK_SIZE)
        ]


class _Content:
    """Owns the header and arrays of an unwritten safetensors file. The library's writer would need it all in memory."""

    def __init__(self, kind: str, arrays: Iterable[Array]) -> None:
        # Putting the widest dtypes first aligns every array.
        self.arrays = sorted(arrays, key=lambda array: -array.dtype.itemsize)
        tensors: dict[str, Any] = {}
        end = 0
        for array in self.arrays:
            start, end = end, end + array.nbytes
            dtype = SAFETENSORS_NAMES[array.dtype]
            tensors[array.key] = {"dtype": dtype, "shape": [array.count], "data_offsets": [start, end]}
        text = json.dumps(tensors, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text
        self.file = File(
            size=len(self.header) + end, header_size=len(self.header), header_checksum=checksum(self.header)
        )
        digest = checksum("".join([self.file.header_checksum, *(c for a in self.arrays for c in a.checksums)]).encode())
        self.name = f"{kind}-{digest}.safetensors"

    def entries(self) -> Iterator[tuple[str, Entry]]:
        offset = len(self.header)
        for a in self.arrays:
            yield a.key, Entry(file=self.name, offset=offset, dtype=a.dtype, count=a.count, checksums=a.checksums)
            offset += a.nbytes

    def chunks(self) -> Iterator[bytes | memoryview]:
        yield self.header
        for array in self.arrays:
            yield from array.windows()

    def is_in(self, path: Path) -> bool:
        """Reads the file to check that it holds exactly this content, and makes it durable."""
        buffer = memoryview(bytearray(max(BLOCK_SIZE, len(self.header))))
        expected = [(0, len(self.header), self.file.header_checksum)]
        for _, entry in self.entries():
            stop = entry.offset + entry.count * entry.dtype.itemsize
            starts = range(entry.offset, stop, BLOCK_SIZE)
            expected += [(at, min(BLOCK_SIZE, stop - at), c) for at, c in zip(starts, entry.checksums, strict=True)]
        try:
            with files.open_regular(path) as (file, size):
                if size != self.file.size:
                    return False
                for offset, length, stated in expected:
                    files.read_into(file, offset, buffer[:length])
                    if checksum(buffer[:length]) != stated:
                        return False
                os.fsync(file.fileno())
        except CheckpointError:
            return False
        return True


Stamp = tuple[int, int, int, int]


def _stamp(path: Path) -> Stamp:
    status = path.lstat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class History:
    """Remembers this rank's folders in the last few checkpoints, and which files in them are known to be intact."""

    def __init__(self) -> None:
        self._folders: dict[Path, Mapping[str, Stamp]] = {}

    def add(self, folder: Path, sound: Mapping[str, Stamp] | None = None) -> None:
        older = {path: stamps for path, stamps in self._folders.items() if path != folder}
        sound = self._folders.get(folder, {}) if sound is None else sound
        self._folders = {folder: sound, **dict(list(older.items())[: _REMEMBERED_CHECKPOINTS - 1])}

    def sources(self, others: Iterable[Path]) -> dict[Path, Mapping[str, Stamp]]:
        """Returns the folders in which to look for a file, newest first."""
        return self._folders | {folder: {} for folder in others if folder not in self._folders}


class RankWriter:
    """Owns one rank's folder during a save. It writes or links each file, and builds the index."""

    def __init__(self, folder: Path, sources: Mapping[Path, Mapping[str, Stamp]]) -> None:
        self._folder = folder
        self._sources = sources
        self._files: dict[str, File] = {}
        self._entries: dict[str, Entry] = {}
        self.stamps: dict[str, Stamp] = {}

    def add_file(self, kind: str, arrays: Iterable[Array]) -> None:
        content = _Content(kind, (array for array in arrays if array.count))
        if not content.arrays:
            return
        path = self._folder / content.name
        with files.io_errors("write", path):
            if not self._link(content, path):
                files.write_new(path, content.chunks())
            self.stamps[content.name] = _stamp(path)
        self._files[content.name] = content.file
        self._entries.update(content.entries())

    def add_alias(self, array: Array, key: str) -> bool:
        """Stores an array as a second name of the one under ``key``, if that has the same content."""
        entry = self._entries.get(key)
        if entry is None or (entry.dtype, entry.count) != (array.dtype, array.count):
            return False
        if entry.checksums != array.checksums:
            return False
        self._entries[array.key] = entry
        return True

    def finish(self, cohorts: Sequence[CohortState | None], values: dict[str, Any]) -> str:
        """Writes the index, and returns its checksum."""
        text = to_json(Index(files=self._files, arrays=self._entries, cohorts=list(cohorts), values=values))
        with files.io_errors("write", self._folder):
            files.write_new(self._folder / INDEX, [text])
            files.sync_directory(self._folder)
        return checksum(text)

    def _link(self, content: _Content, path: Path) -> bool:
        for folder, sound in self._sources.items():
            try:
                os.link(folder / content.name, path)
            except OSError:  # not there, on another file system, or on one without links
                continue
            # Check the file under its new name, since another file could take the old name meanwhile.
            if _stamp(path) == sound.get(content.name) or content.is_in(path):
                return True
            path.unlink()
        return False
