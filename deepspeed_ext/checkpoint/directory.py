"""The folders of a save directory, and the steps that put a new checkpoint there.

Note [Commit]
    1. write   All ranks write into a hidden staging folder.
    2. place   For a new tag, that folder is renamed. An existing tag gains the new data folder beside its old one.
    3. commit  The tag's manifest is replaced, which switches it to the new data. Then ``latest`` is replaced.
    4. tidy    The old data is deleted.

    A step starts when the previous one is durable on every rank. So whenever the job dies, all the data of the
    manifest that rank 0 sees exists, even when each node has its own disk.
"""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path, PurePath

from ..errors import CheckpointError
from . import files
from .schema import FORMAT

LATEST = "latest"
MANIFEST = "manifest.json"
INDEX = "index.json"

_DATA = re.compile(r"data-[0-9a-f]{16}")
_STAGING = ".saving-"
_DISCARDED = ".discarded-"
_DEEPSPEED_FILES = "*mp_rank_*_states.pt"

StrPath = str | os.PathLike[str]


def rank_name(rank: int) -> str:
    return f"rank-{rank:05d}"


def check_tag(tag: str) -> str:
    path = PurePath(tag)
    if path.is_absolute() or ".." in path.parts or "\0" in tag or tag != tag.strip():
        raise CheckpointError(f"a tag names a folder inside the save directory, which {tag!r:.200} does not")
    if path.parts[:1] == (LATEST,) or tag.startswith((_STAGING, _DISCARDED)):
        raise CheckpointError(f"the name {tag!r} is reserved and cannot be a tag; tag=None loads the latest checkpoint")
    return tag


def latest_tag(directory: Path) -> str | None:
    """Returns the tag that ``latest`` names, "" if the directory is itself a checkpoint, or else None."""
    path = directory / LATEST
    with files.io_errors("read", path):
        if not os.path.lexists(path):
            return "" if (directory / MANIFEST).exists() else None
        try:
            tag = check_tag(files.read_small(path).decode("utf-8-sig").strip())
        except (CheckpointError, UnicodeError) as error:
            raise CheckpointError(f"{path} does not name a checkpoint: {error}") from None
        if not (directory / tag if tag else directory / MANIFEST).exists():
            raise CheckpointError(f"{path} names the tag {tag!r:.200}, which does not exist")
    return tag


def read_manifest(checkpoint: Path) -> bytes | None:
    """Returns the manifest's text, or None for a checkpoint that plain DeepSpeed wrote."""
    path = checkpoint / MANIFEST
    with files.io_errors("read", checkpoint):
        if not checkpoint.is_dir():
            raise CheckpointError(f"there is no checkpoint at {checkpoint}")
        deepspeed_files = list(checkpoint.glob(_DEEPSPEED_FILES))
        if deepspeed_files and not os.path.lexists(path):
            return None
        # Older files are harmless: our save over a DeepSpeed checkpoint leaves them if it is killed before it tidies.
        if any(file.stat().st_mtime_ns > path.stat().st_mtime_ns for file in deepspeed_files):
            raise CheckpointError(
                f"plain DeepSpeed has saved over {checkpoint}, which now holds two checkpoints. Delete {MANIFEST} to "
                f"load DeepSpeed's, or {_DEEPSPEED_FILES} to load the older one"
            )
    return files.read_small(path)


def rank_directories(directory: Path, tag: str, rank: int) -> list[Path]:
    """Returns those of this rank's folders that can be found in the tag and in the latest checkpoint."""
    found: list[Path] = []
    with suppress(CheckpointError, OSError):
        found += (directory / tag).glob(f"data-*/{rank_name(rank)}")
        if (latest := latest_tag(directory)) not in (None, tag):
            found += (directory / str(latest)).glob(f"data-*/{rank_name(rank)}")
    return found


class Staging:
    """Owns the staging folder of one save, on one rank. See Note [Commit].

    The rank that succeeds in creating the staging folder is the leader: it performs steps 2 to 4 for all ranks that
    share its file system. On the other ranks those steps do nothing.
    """

    def __init__(self, directory: Path, tag: str, token: str) -> None:
        self.directory = directory
        self.checkpoint = directory / tag
        self.data = f"data-{token}"
        self.leads = False
        self._root = directory / f"{_STAGING}{token}"
        self._overwrites = False

    def claim(self) -> None:
        with files.io_errors("create", self._root):
            files.make_directories(self.directory)
            try:
                self._root.mkdir()
            except FileExistsError:
                return
        self.leads = True
        self._sweep()

    def rank_directory(self, rank: int) -> Path:
        path = self._root / self.data / rank_name(rank)
        with files.io_errors("create", path):
            path.parent.mkdir(exist_ok=True)
            path.mkdir()
        return path

    def place(self, manifest: bytes) -> None:
        if not self.leads:
            return
        with files.io_errors("write", self.checkpoint):
            files.write_new(self._root / MANIFEST, [manifest])
            files.sync_directory(self._root / self.data)
            self._overwrites = self.checkpoint.exists()
            if self._overwrites:
                os.rename(self._root / self.data, self.checkpoint / self.data)
                files.sync_directory(self.checkpoint)
            else:
                files.sync_directory(self._root)
                files.make_directories(self.checkpoint.parent)
                os.rename(self._root, self.checkpoint)
                files.sync_directory(self.checkpoint.parent)

    def commit(self, latest: str | None) -> None:
        if not self.leads:
            return
        with files.io_errors("write", self.checkpoint):
            if not (self.checkpoint / self.data).is_dir():
                raise CheckpointError(f"{self.checkpoint / self.data} was deleted during the save")
            if self._overwrites:
                os.replace(self._root / MANIFEST, self.checkpoint / MANIFEST)
                files.sync_directory(self.checkpoint)
            if latest is not None:
                files.replace(self.directory / LATEST, latest.encode())

    def tidy(self) -> None:
        """Deletes the old data. The checkpoint is already complete, so what remains is left for the tag's next save."""
        if not self.leads:
            return
        self.abandon()
        with suppress(OSError):
            for path in list(self.checkpoint.iterdir()):
                if _DATA.fullmatch(path.name) and path.name != self.data:
                    shutil.rmtree(path, ignore_errors=True)
                elif path.match(_DEEPSPEED_FILES):
                    path.unlink()

    def abandon(self) -> None:
        if self.leads:
            shutil.rmtree(self._root, ignore_errors=True)

    def _sweep(self) -> None:
        """Deletes what killed saves left behind."""
        with suppress(OSError):
            for path in list(self.directory.iterdir()):
                if path != self._root and path.name.startswith((_STAGING, _DISCARDED)):
                    # Rename first, so that another job still saving there fails instead of committing partial data.
                    discarded = path.with_name(path.name.replace(_STAGING, _DISCARDED))
                    os.rename(path, discarded)
                    shutil.rmtree(discarded, ignore_errors=True)


def holds_our_format(directory: StrPath, tag: object) -> bool:
    """Tells whether the checkpoint is in our format. It never raises: DeepSpeed's loader judges everything else."""
    try:
        name = latest_tag(Path(directory)) if tag is None else str(tag)
        return name is not None and FORMAT.encode() in (read_manifest(Path(directory) / name) or b"")
    except (CheckpointError, OSError, TypeError, ValueError):
        return False
