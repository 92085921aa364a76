"""The names in a save directory, and how a reader finds a checkpoint there."""

from __future__ import annotations

import os
from pathlib import Path, PurePath

from ...errors import CheckpointError
from ..format.schema import FORMAT
from . import files

LATEST = "latest"
MANIFEST = "manifest.json"
RANKS = "ranks"
MARKER = ".saving-"
DEEPSPEED_FILES = "*mp_rank_*_states.pt"

StrPath = str | os.PathLike[str]


def rank_name(rank: int) -> str:
    return f"rank-{rank:05d}"


def index_name(token: str | None) -> str:
    return "index.json" if token is None else f"index-{token}.json"


def check_tag(tag: str) -> str:
    path = PurePath(tag)
    if path.is_absolute() or ".." in path.parts or "\0" in tag or tag != tag.strip():
        raise CheckpointError(f"a tag names a folder inside the save directory, which {tag!r:.200} does not")
    if path.parts[:1] in ((LATEST,), (LATEST + files.SPARE,)) or tag.startswith((MARKER, ".discarded-")):
        raise CheckpointError(f"the name {tag!r} is reserved and cannot be a tag; tag=None loads the latest checkpoint")
    return tag


def latest_tag(directory: Path) -> str | None:
    """Returns the tag that ``latest`` names, "" if the directory is itself a checkpoint, or else None."""
    with files.io_errors("read", directory / LATEST):
        path = files.current(directory / LATEST)
        if not os.path.lexists(path):
            return "" if files.current(directory / MANIFEST).exists() else None
        try:
            tag = check_tag(files.read_small(path).decode("utf-8-sig").strip())
        except (CheckpointError, UnicodeError) as error:
            raise CheckpointError(f"{path} does not name a checkpoint: {error}") from None
        if not files.exists(directory / tag if tag else files.current(directory / MANIFEST)):
            raise CheckpointError(f"{path} names the tag {tag!r:.200}, which does not exist")
    return tag


def find_tag(directory: StrPath, tag: object) -> str | None:
    """Returns the given tag after checking it, or by default the latest one."""
    return latest_tag(Path(directory)) if tag is None else check_tag(str(tag))


def read_manifest(checkpoint: Path) -> bytes | None:
    """Returns the manifest's text, or None for a checkpoint that plain DeepSpeed wrote."""
    with files.io_errors("read", checkpoint):
        path = files.current(checkpoint / MANIFEST)
        if not checkpoint.is_dir():
            raise CheckpointError(f"there is no checkpoint at {checkpoint}")
        deepspeed_files = list(checkpoint.glob(DEEPSPEED_FILES))
        if deepspeed_files and not os.path.lexists(path):
            return None
        # Older files are harmless: our save over a DeepSpeed checkpoint leaves them if it is killed before it tidies.
        if any(file.stat().st_mtime_ns > path.stat().st_mtime_ns for file in deepspeed_files):
            raise CheckpointError(
                f"plain DeepSpeed has saved over {checkpoint}, which now holds two checkpoints. Delete {MANIFEST} to "
                f"load DeepSpeed's, or {DEEPSPEED_FILES} to load the older one"
            )
    return files.read_small(path)


def holds_our_format(directory: StrPath, tag: object) -> bool:
    """Tells whether the checkpoint is in our format. It never raises: DeepSpeed's loader judges everything else."""
    try:
        name = latest_tag(Path(directory)) if tag is None else str(tag)
        return name is not None and FORMAT.encode() in (read_manifest(Path(directory) / name) or b"")
    except (CheckpointError, OSError, TypeError, ValueError):
        return False
