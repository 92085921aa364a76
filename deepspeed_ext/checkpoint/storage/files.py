"""Durable writes that any file system can take, and reads that stay inside a checkpoint."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from ...errors import CheckpointError
from ...messages import clip
from ..format.schema import MAX_JSON_SIZE, damaged

SPARE = ".spare"
PATIENCE = 65.0  # seconds

_MKDIR_ATTEMPTS = 4  # a parent may vanish again while other ranks delete the last files in it
_CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV, errno.EEXIST, errno.EINVAL)


@contextmanager
def io_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"cannot {action} {clip(str(error.filename or path), 1000)}: {error.strerror or error}"
        ) from error


class Syncs(ExitStack):
    """Writes files, and leaves the wait for the disk to other threads, so that the caller can go on working."""

    def __init__(self) -> None:
        super().__init__()
        self._threads = self.enter_context(ThreadPoolExecutor(4, "deepspeed_ext-sync"))
        self._pending: list[tuple[Path, Future[None]]] = []

    def write_new(self, path: Path, chunks: Iterable[bytes | memoryview], mode: int = 0o666) -> None:
        self._pending.append((path, self._threads.submit(_sync_and_close, _write_new(path, chunks, mode))))

    def directory(self, path: Path) -> None:
        self._pending.append((path, self._threads.submit(_sync_unless_gone, path)))

    def wait(self) -> None:
        """Returns when every file and folder so far is durable."""
        while self._pending:
            path, outcome = self._pending.pop(0)
            with io_errors("write", path):
                outcome.result()


def _write_new(path: Path, chunks: Iterable[bytes | memoryview], mode: int) -> BinaryIO:
    """The file must not exist yet, because an existing one may be linked into other checkpoints."""
    with io_errors("write", path), ExitStack() as on_error:
        file = on_error.enter_context(_create(path, mode))
        file.writelines(chunks)
        file.flush()
        on_error.pop_all()
        return file


def _create(path: Path, mode: int) -> BinaryIO:
    """Creates the file, and its folder again if need be: on a bucket a folder vanishes with its last file."""

    def create() -> BinaryIO:
        return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))

    try:
        return create()
    except FileNotFoundError:
        make_directories(path.parent)
        return create()


def _sync_unless_gone(path: Path) -> None:
    with suppress(FileNotFoundError):
        sync_directory(path)


def _sync_and_close(file: BinaryIO) -> None:
    with file:
        os.fsync(file.fileno())


class Replacement:
    """Replaces a small file so that a reader, which uses ``current``, finds the old or the new content whole.

    Where files cannot be renamed, a spare copy stands in while the file is deleted and written again.
    """

    def __init__(self, path: Path, content: bytes, token: str, mode: int = 0o666) -> None:
        self.path, self._content, self._mode = path, content, mode
        self.staged = path.with_name(f".{path.name}.{token}")

    def stage(self, syncs: Syncs) -> None:
        syncs.write_new(self.staged, [self._content], self._mode)

    def commit(self) -> None:
        """Puts the staged content in place. The caller must sync the folder."""
        spare = _spare_of(self.path)
        with io_errors("write", self.path):
            try:
                os.replace(self.staged, self.path)
            except OSError as error:
                if error.errno not in _CANNOT_RENAME:
                    raise
                self.staged.unlink()
                if _has_content(self.path):
                    self._write_afresh(spare)
                self._write_afresh(self.path)
            delete([spare])

    def _write_afresh(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        try:
            _sync_and_close(_write_new(path, [self._content], self._mode))
        except (CheckpointError, OSError):
            delete([path])
            raise


def current(path: Path) -> Path:
    """Returns the path to read for a file that ``Replacement`` writes: its spare copy if a kill left no other."""
    spare = _spare_of(path)
    return spare if not (exists(path) and _has_content(path)) and _has_content(spare) else path


def _spare_of(path: Path) -> Path:
    return path.with_name(path.name + SPARE)


def _has_content(path: Path) -> bool:
    try:
        return path.lstat().st_size > 0
    except (FileNotFoundError, NotADirectoryError):
        return False


def delete(paths: Iterable[Path]) -> None:
    """Deletes files that do no harm if they stay, and ignores errors."""
    for path in paths:
        with suppress(OSError):
            path.unlink()


def exists(path: Path) -> bool:
    """An NFS client remembers for up to a minute that a name was missing, unless the folder is opened again."""
    if not os.path.lexists(path):
        for folder in reversed(path.absolute().parents):
            with suppress(OSError), os.scandir(folder):
                pass
    return os.path.lexists(path)


def appears(path: Path) -> bool:
    """Waits for a file that another node has made, for as long as mounts commonly cache a folder."""
    deadline, pause = time.monotonic() + PATIENCE, 0.05
    while not exists(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 2)
    return True


def make_directories(path: Path) -> list[Path]:
    """Returns the folders that it made. It does not look for them first, since an NFS client would cache the miss."""
    made: list[Path] = []
    for attempts_left in reversed(range(_MKDIR_ATTEMPTS)):
        try:
            path.mkdir()
        except FileExistsError:
            return [*made, path] if attempts_left < _MKDIR_ATTEMPTS - 1 else []
        except FileNotFoundError:
            if not attempts_left:
                raise
            made += [] if exists(path.parent) else make_directories(path.parent)
        else:
            break
    return [*made, path]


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
