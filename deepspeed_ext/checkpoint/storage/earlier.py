"""This rank's files in earlier checkpoints, which a save can use in place of writing the same arrays again."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ...errors import CheckpointError
from ..format.array import Array
from ..format.schema import BLOCK_SIZE, MASTER, WEIGHT, ArrayEntry, Index, checksum, decoding
from . import files

_REMEMBERED = 4

Stamp = tuple[int, int, int, int]


def stamp_of(path: Path) -> Stamp:
    status = path.lstat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class EarlierSave:
    """One rank's index in an earlier checkpoint. It is only a hint: no file is used without ``is_intact``."""

    def __init__(self, path: Path, index: Index | None = None, stamps: Mapping[str, Stamp] | None = None) -> None:
        """``stamps`` identify the files that this process has written or verified, which need no second check."""
        self.path, self._index, self._stamps = path, index, stamps or {}

    @cached_property
    def index(self) -> Index:
        if self._index is not None:
            return self._index
        with suppress(CheckpointError), decoding(self.path):
            return Index.model_validate(json.loads(files.read_small(self.path)))
        return Index(files={}, arrays={}, cohorts=[], values={})

    def find(self, array: Array) -> ArrayEntry | None:
        entry = self.index.arrays.get(array.key)
        if entry is None or (entry.dtype, entry.count) != (array.dtype, array.count) or self._is_alias(array, entry):
            return None
        return entry if entry.checksums == array.checksums else None

    def is_intact(self, name: str, path: Path, entries: Iterable[ArrayEntry]) -> bool:
        """Whether the file ``name``, which is now at ``path``, holds these arrays. If so, it is durable too."""
        stated = self.index.files[name]
        blocks = [(0, stated.header_size, stated.header_checksum)]
        with suppress(CheckpointError, OSError):
            if stamp_of(path) == self._stamps.get(name):
                return True
            for entry in entries:
                stop = entry.offset + entry.count * entry.dtype.itemsize
                starts = zip(range(entry.offset, stop, BLOCK_SIZE), entry.checksums, strict=True)
                blocks += [(start, min(BLOCK_SIZE, stop - start), expected) for start, expected in starts]
            buffer = memoryview(bytearray(max(BLOCK_SIZE, stated.header_size)))
            with files.open_regular(path) as (file, size):
                for start, length, expected in sorted(blocks):
                    files.read_into(file, start, buffer[:length])
                    if checksum(buffer[:length]) != expected:
                        return False
                os.fsync(file.fileno())
                return size == stated.size
        return False

    def _is_alias(self, array: Array, entry: ArrayEntry) -> bool:
        """A master that was stored as its weight's bytes is not in the file under its own key."""
        field, _, rest = array.key.partition("/")
        return field == MASTER and self.index.arrays.get(f"{WEIGHT}/{rest}") == entry


class SaveHistory:
    """Remembers the last few checkpoints that this rank has saved or loaded, wherever they are."""

    def __init__(self) -> None:
        self._saves: list[EarlierSave] = []

    def add(self, save: EarlierSave) -> None:
        self._saves = [save, *(old for old in self._saves if old.path.parent != save.path.parent)][:_REMEMBERED]

    def note_load(self, path: Path) -> None:
        self.add(self._known(path))

    def candidates(self, own_tag: Path | None, latest: Path | None) -> list[EarlierSave]:
        """Returns the saves in which to look for an array. ``own_tag`` is first, since its files need no link."""
        paths = [own_tag, *(save.path for save in self._saves), latest]
        return [self._known(path) for path in dict.fromkeys(paths) if path is not None]

    def _known(self, path: Path) -> EarlierSave:
        return next((save for save in self._saves if save.path == path), None) or EarlierSave(path)
