"""Writes one rank's files, and keeps or hard-links those of earlier checkpoints that still serve."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..format.array import Array
from ..format.safetensors_header import lay_out
from ..format.schema import ArrayEntry, CohortState, File, Index, checksum, to_json
from . import files
from .compaction import MOST_FILES, Use, files_to_keep
from .directory import index_name
from .earlier import EarlierSave, stamp_of

_EarlierFile = tuple[EarlierSave, str]


class RankWriter:
    """Owns one rank's folder during a save, and builds its index. Every file that it adds has the save's token."""

    def __init__(
        self, folder: Path, token: str, earlier: Sequence[EarlierSave], present: Path | None, syncs: files.Syncs
    ) -> None:
        """``present`` is this rank's index in the checkpoint that the save replaces."""
        self._folder, self._token, self._syncs = folder, token, syncs
        # This folder's files from any save but the present checkpoint are about to be deleted, perhaps by another job.
        self._earlier = [save for save in earlier if save.path.parent != folder or save.path == present]
        self._numbers = itertools.count()
        self._files: dict[str, File] = {}
        self._entries: dict[str, ArrayEntry] = {}
        self._waiting: list[Array] = []
        self._adopted: dict[_EarlierFile, str] = {}
        self._damaged: set[_EarlierFile] = set()

    def write_changed(self, kind: str, arrays: Iterable[Array]) -> None:
        """Writes the arrays that no earlier save has to one file, since they will also become outdated together."""
        changed: list[Array] = []
        for array in arrays:
            (self._waiting if self._find(array) else changed).append(array)
        self._write(kind, changed)

    def write_the_rest(self, arrays: Iterable[Array]) -> None:
        arrays = [array for array in (*self._waiting, *arrays) if array.count]
        while (kept := self._adopt_files_for(arrays)) is None:
            pass
        for (save, old_name), name in self._adopted.items():
            if (save, old_name) in kept:
                self._files[name] = save.index.files[old_name]
                for key, entry in kept[save, old_name].items():
                    self._entries[key] = entry if name == old_name else entry.model_copy(update={"file": name})
            elif name != old_name:
                (self._folder / name).unlink()
        self._write("other", [array for array in arrays if array.key not in self._entries])

    def finish(self, aliases: Mapping[str, str], cohorts: list[CohortState | None], values: dict[str, Any]) -> str:
        """Write the index, and return its checksum. ``aliases`` maps keys to those of arrays with the same content."""
        self._entries |= {alias: self._entries[key] for alias, key in aliases.items()}
        text = to_json(Index.model_construct(files=self._files, arrays=self._entries, cohorts=cohorts, values=values))
        self._syncs.write_new(self._folder / index_name(self._token), [text])
        self._syncs.directory(self._folder)
        return checksum(text)

    def wait(self) -> EarlierSave:
        """Waits for the disk, and returns the record of this save that later saves use."""
        self._syncs.wait()
        with files.io_errors("write", self._folder):
            stamps = {name: stamp_of(self._folder / name) for name in self._files}
        index = Index.model_construct(files=self._files, arrays=self._entries, cohorts=[], values={})
        return EarlierSave(self._folder / index_name(self._token), index, stamps)

    def _find(self, array: Array) -> tuple[_EarlierFile, ArrayEntry] | None:
        for save in self._earlier:
            if (entry := save.find(array)) and (save, entry.file) not in self._damaged:
                return (save, entry.file), entry
        return None

    def _adopt_files_for(self, arrays: list[Array]) -> dict[_EarlierFile, dict[str, ArrayEntry]] | None:
        """Returns the files to keep with their arrays, or None if one has proved unusable and the caller must retry."""
        held: dict[_EarlierFile, dict[str, ArrayEntry]] = defaultdict(dict)
        needed: dict[_EarlierFile | None, int] = defaultdict(int)
        for array in arrays:
            file, entry = self._find(array) or (None, None)
            needed[file] += array.nbytes
            if file and entry:
                held[file][array.key] = entry
        stated = {(save, name): save.index.files[name] for save, name in held}
        uses = {file: Use(sizes.size - sizes.header_size, needed[file]) for file, sizes in stated.items()}
        kept = {file: held[file] for file in files_to_keep(uses, needed[None], MOST_FILES - len(self._files))}
        return kept if all(self._adopt(file, entries.values()) for file, entries in kept.items()) else None

    def _adopt(self, file: _EarlierFile, entries: Iterable[ArrayEntry]) -> bool:
        save, old_name = file
        if file not in self._adopted:
            name = old_name if save.path.parent == self._folder else self._new_name(old_name.partition("-")[0])
            try:
                if name != old_name:
                    os.link(save.path.with_name(old_name), self._folder / name)
            except OSError:  # the file is gone, on another file system, or on one without links
                self._earlier.remove(save)
                return False
            self._adopted[file] = name
        # Check the file under its new name, since another file could have taken the old name meanwhile.
        if save.is_intact(old_name, self._folder / self._adopted[file], entries):
            return True
        self._damaged.add(file)
        return False

    def _write(self, kind: str, arrays: Iterable[Array]) -> None:
        by_key = {array.key: array for array in arrays if array.count}
        if not by_key:
            return
        header, offsets = lay_out({key: (array.dtype, [array.count]) for key, array in by_key.items()})
        name, windows = self._new_name(kind), (window for key in offsets for window in by_key[key].windows())
        self._syncs.write_new(self._folder / name, itertools.chain([header], windows))
        size = len(header) + sum(array.nbytes for array in by_key.values())
        self._files[name] = File(size=size, header_size=len(header), header_checksum=checksum(header))
        for key, array in by_key.items():
            self._entries[key] = ArrayEntry(
                file=name, offset=offsets[key], dtype=array.dtype, count=array.count, checksums=array.checksums
            )

    def _new_name(self, kind: str) -> str:
        return f"{kind}-{self._token}-{next(self._numbers)}.safetensors"
