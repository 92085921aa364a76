"""The steps that put a new checkpoint into a save directory. They need no link, no chmod and no rename of a folder.

Note [Commit]
    1. begin   Rank 0 leaves a marker with the save's token, and cancels every other save to the directory.
    2. write   Each rank adds files to its own folder in the tag. Their names have the token, so none is overwritten.
    3. stage   Rank 0 writes the manifest under a temporary name.
    4. commit  It renames the manifest, which switches the tag to the new files. Then it replaces ``latest``.
    5. tidy    Each rank deletes the files in its folder that the new index does not name.

    Step 4 starts when steps 1 to 3 are durable on every rank. With node-local storage the lowest rank on each other
    disk repeats step 4 afterwards, so rank 0's manifest is always the one that counts.

Note [Other saves]
    A marker may belong to a job that was killed, or to one that is still saving. Both are cancelled alike: rank 0
    deletes the marker, then the staged manifest, and only then reads the tag's manifest to see which files are needed.
    A save checks its marker between staging and renaming, so a cancelled save either has committed or never will.

    Only files with the cancelled save's token are deleted at once. Step 5 deletes only files that were listed in step
    2. Any save that began before that listing would have cancelled this one, so no save deletes a later one's files.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import secrets
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from ...errors import CheckpointError
from ..format.schema import TOKEN, DataName, Token
from . import files
from .directory import DEEPSPEED_FILES, LATEST, MANIFEST, MARKER, RANKS, check_tag, index_name, latest_tag, rank_name
from .saved_scripts import missing_scripts

_DATA_FOLDER = re.compile(rf"{RANKS}|data-{TOKEN}")
_RANK_FOLDER = re.compile(r"rank-(\d{5})")
_OUR_FILE = re.compile(rf"index(-{TOKEN})?\.json|[a-z]+-[0-9a-f-]+\.safetensors")
_STAGED = re.compile(rf"\.(manifest\.json|latest|zero_to_\w+\.py)\.{TOKEN}")
_LEFTOVER = re.compile(rf"\.(?:saving|discarded)-({TOKEN})")  # a marker, or a folder in which format 1 was written


class _Committed(BaseModel):
    """The fields of a tag's manifest that tell where its files are."""

    data: DataName
    save: Token | None = None


class Tag(NamedTuple):
    """A tag's folder as rank 0 has found it."""

    name: str
    committed: _Committed | None
    folders: dict[str, int]
    """For each data folder, the number of ranks that may have a folder in it."""


class Survey(NamedTuple):
    """Rank 0's findings in step 1. The other ranks get them, so that they need not look for missing files."""

    token: str
    own: Tag
    latest: Tag | None
    unfinished: dict[str, Tag]
    """By token, the tags of the saves that have been cancelled, before their commit or after it."""


class Commit:
    """Owns one rank's steps in one save, apart from the content of its files. See Note [Commit]."""

    def __init__(self, directory: Path, tag: str, rank: int, world_size: int, syncs: files.Syncs) -> None:
        self._directory, self._tag, self._rank, self._world_size = directory, tag, rank, world_size
        self._checkpoint, self._syncs = directory / tag, syncs
        self.folder = self._checkpoint / RANKS / rank_name(rank)
        self.token = secrets.token_hex(8)
        self._replacements: list[files.Replacement] = []
        self._earlier_files: list[Path] = []
        self._maybe_empty: list[Path] = []

    @property
    def _marker(self) -> Path:
        return self._directory / f"{MARKER}{self.token}"

    def begin(self) -> Survey:
        """Step 1. Call it on rank 0 alone."""
        self._make(self._directory)
        with files.io_errors("write", self._marker):
            with self._marker.open("x", encoding="utf-8", errors="surrogateescape") as marker:
                marker.write(self._tag)
            self._make(self.folder)
            cancelled = dict(self._cancel_others())
            latest = None
            with suppress(CheckpointError):
                latest = latest_tag(self._directory)
            return Survey(self.token, self._survey(self._tag), self._survey(latest) if latest else None, cancelled)

    def join(self, survey: Survey, node_local: bool) -> None:
        """Call it on every rank before step 2. It frees the space that cancelled saves have taken."""
        self.token = survey.token
        if self._rank != 0 and not node_local and not files.appears(self._marker):
            raise CheckpointError(
                f"{self._directory} is not the folder that rank 0 saves to, or another job has begun to save "
                "there. Pass every rank the same one, on a file system that shows a new file to all nodes within "
                "a minute, or set checkpoint.use_node_local_storage in the DeepSpeed config"
            )
        for token, tag in survey.unfinished.items():
            leftovers = self._unneeded_in(tag)
            files.delete(path for path in leftovers if token in path.name)
            self._earlier_files += leftovers
        self._make(self.folder)  # only now, since on a bucket a folder may vanish with its last file
        self._earlier_files += self._files_in(survey.own)
        of_deepspeed = sorted(self._checkpoint.glob(DEEPSPEED_FILES))
        self._earlier_files += of_deepspeed if node_local else of_deepspeed[self._rank :: self._world_size]
        for folder in (self._checkpoint, self._directory) if node_local else ():
            with suppress(FileNotFoundError):
                self._earlier_files += [path for path in folder.iterdir() if _STAGED.fullmatch(path.name)]

    def index_in(self, tag: Tag | None) -> Path | None:
        if tag is None or tag.committed is None:
            return None
        return self._directory / tag.name / tag.committed.data / rank_name(self._rank) / index_name(tag.committed.save)

    def leads_its_disk(self) -> bool:
        """Whether no lower rank has written to this file system. Call it when all ranks have written."""
        with files.io_errors("read", self.folder.parent):
            lower = (path for path in self.folder.parent.iterdir() if path.name < self.folder.name)
            return not any((path / index_name(self.token)).exists() for path in lower)

    def stage(self, manifest: bytes, latest: bool) -> None:
        self._replacements = list(missing_scripts(self._directory, self.token))
        self._replacements.append(files.Replacement(self._checkpoint / MANIFEST, manifest, self.token))
        if latest:
            self._replacements.append(files.Replacement(self._directory / LATEST, self._tag.encode(), self.token))
        for replacement in self._replacements:
            replacement.stage(self._syncs)
        self._syncs.wait()
        try:
            if self._rank == 0:
                self._marker.read_bytes()  # read it, since a mount may answer a stat from its cache
        except OSError:
            raise CheckpointError(f"another job has begun to save to {self._directory}, which cancels this") from None

    def commit(self) -> None:
        for replacement in self._replacements:
            replacement.commit()
            with files.io_errors("write", replacement.path):
                files.sync_directory(replacement.path.parent)

    def tidy(self, needed: Container[str]) -> None:
        """Step 5. The checkpoint is complete already, so a file that cannot be deleted is left for the next save."""
        files.delete(path for path in self._earlier_files if path.parent != self.folder or path.name not in needed)
        if self._rank == 0:
            files.delete([self._marker])
        self._remove_empty_folders()

    def abandon(self) -> None:
        """Deletes this save's files. Call it only when all ranks know that the save will not commit."""
        for folder in (self.folder, self._checkpoint, self._directory):
            with suppress(OSError):
                # Other ranks on this disk may be deleting these files too.
                files.delete(path for path in list(folder.iterdir()) if self.token in path.name)
        self._maybe_empty += [self.folder, self.folder.parent, self._checkpoint]
        self._remove_empty_folders()

    def _make(self, folder: Path) -> None:
        with files.io_errors("create", folder):
            for made in files.make_directories(folder):
                self._syncs.directory(made.parent)

    def _cancel_others(self) -> Iterator[tuple[str, Tag]]:
        """See Note [Other saves]."""
        for path in list(self._directory.iterdir()):
            if path == self._marker or not (found := _LEFTOVER.fullmatch(path.name)):
                continue
            token, name = found[1], path.name
            with suppress(FileNotFoundError, CheckpointError):  # its save has just ended, or a power cut has garbled it
                if path.is_dir():
                    (path / MANIFEST).unlink(missing_ok=True)
                else:
                    name = path.read_text(encoding="utf-8", errors="surrogateescape")
                    path.unlink()
                    staged = files.Replacement(self._directory / check_tag(name) / MANIFEST, b"", token).staged
                    staged.unlink(missing_ok=True)
                    files.delete(self._directory.glob(f".*.{token}"))
                tag = self._survey(name)
                if tag.committed is not None or not files.current(self._directory / name / MANIFEST).exists():
                    yield token, tag

    def _survey(self, name: str) -> Tag:
        checkpoint, committed, folders = self._directory / name, None, {}
        manifest = files.current(checkpoint / MANIFEST)
        # An error of the disk must not be taken for "never committed".
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
            committed = _Committed.model_validate(json.loads(manifest.read_bytes()))
        with suppress(FileNotFoundError, NotADirectoryError):
            for data in filter(_DATA_FOLDER.fullmatch, os.listdir(checkpoint)):
                ranks = filter(None, map(_RANK_FOLDER.fullmatch, os.listdir(checkpoint / data)))
                folders[data] = max([self._world_size, *(int(found[1]) + 1 for found in ranks)])
        return Tag(name, committed, folders)

    def _unneeded_in(self, tag: Tag) -> list[Path]:
        """Lists the files that the committed index does not name. A later save may have kept files of any token."""
        unneeded = []
        for folder, paths in itertools.groupby(self._files_in(tag), lambda path: path.parent):
            needed = set()
            if tag.committed is not None and folder.parent.name == tag.committed.data:
                index = folder / index_name(tag.committed.save)
                try:
                    needed = {index.name, *json.loads(files.read_small(index))["files"]}
                except (CheckpointError, ValueError, LookupError, TypeError, RecursionError):
                    continue
            unneeded += [path for path in paths if path.name not in needed]
        return unneeded

    def _files_in(self, tag: Tag) -> Iterator[Path]:
        """Yields the files that this rank may delete: its own, and a share of those that a larger job has left."""
        checkpoint = self._directory / tag.name
        self._maybe_empty.append(checkpoint)
        for data, count in tag.folders.items():
            for rank in range(self._rank, count, self._world_size):
                folder = checkpoint / data / rank_name(rank)
                with suppress(OSError):
                    yield from (folder / name for name in os.listdir(folder) if _OUR_FILE.fullmatch(name))
                if folder != self.folder:
                    self._maybe_empty += [folder, folder.parent, checkpoint]

    def _remove_empty_folders(self) -> None:
        """Every rank tries each folder, and the last rank to empty a shared one succeeds."""
        for folder in self._maybe_empty:
            if folder != self._directory:
                with suppress(OSError):
                    folder.rmdir()
