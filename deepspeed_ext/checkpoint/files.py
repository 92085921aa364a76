"""Durable writes, and reads that stay inside a checkpoint."""

from __future__ import annotations

import errno
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from ..errors import CheckpointError
from ..messages import clip
from .schema import MAX_JSON_SIZE, damaged


@contextmanager
def io_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"cannot {action} {clip(str(error.filename or path), 1000)}: {error.strerror or error}"
        ) from error


def write_new(path: Path, chunks: Iterable[bytes | memoryview], mode: int = 0o666) -> None:
    """Writes a file that must not exist yet, because an existing one may be linked into other checkpoints."""
    with io_errors("write", path), open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        for chunk in chunks:
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())


def replace(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Replaces a file's content, atomically and durably."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        write_new(temporary, [content], mode)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_directory(path.parent)


def make_directories(path: Path) -> None:
    missing = [directory for directory in (path, *path.parents) if not directory.is_dir()]
    for directory in reversed(missing):
        directory.mkdir(exist_ok=True)
        sync_directory(directory.parent)


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems have no such operation.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise CheckpointError(f"{path} is a symbolic link, and a checkpoint must hold its own files; copy with cp -rL")


@contextmanager
def open_regular(path: Path) -> Iterator[tuple[FileIO, int]]:
    """Opens a regular file for reading, and yields it with its size. Links and special files are refused."""
    with io_errors("read", path):
        try:
            # Without O_NONBLOCK, opening a named pipe would hang.
            file = FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK))
        except OSError:
            refuse_link(path)
            raise
        with file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise damaged(path, "it is not a regular file")
            os.set_blocking(file.fileno(), True)
            yield file, status.st_size


def read_small(path: Path) -> bytes:
    with open_regular(path) as (file, size):
        if size > MAX_JSON_SIZE:
            raise damaged(path, f"it has {size:,} bytes, and the limit is {MAX_JSON_SIZE:,}")
        return file.readall()


def read_into(file: FileIO, offset: int, buffer: memoryview) -> None:
    # No memory map is used, since with one a truncated file or a failing disk would kill the process with SIGBUS.
    file.seek(offset)
    while buffer:
        count = file.readinto(buffer)
        if not count:
            raise damaged(Path(str(file.name)), "it ends too early")
        buffer = buffer[count:]
