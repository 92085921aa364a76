"""Keeps compiled libraries on disk, and lets concurrent processes share one build.

Note [Concurrent builds]
A library is built in a directory of its own and renamed into place, so a file that exists is complete, and
compilers that outlive a killed build can harm nothing. The lock only keeps ranks from repeating the work. The
operating system releases the lock when its owner dies.
"""

import os
import platform
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock

from deepspeed_ext.ops import toolchain

_PREBUILT = Path(__file__).parent
_ABANDONED_AFTER = 24 * 3600  # seconds; far above the time limit of a build, and any difference between clocks


def directory() -> Path:
    """Returns the cache folder, which is under the root that torch's and DeepSpeed's own extensions use."""
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or (
        Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "torch_extensions"
    )
    # A home directory is often shared by containers with different C libraries.
    return Path(root).absolute() / "deepspeed_ext" / ("".join(platform.libc_ver()) or platform.system())


def find(device_type: str) -> Path | None:
    """Finds a library built from the current sources: the cached one, or else the one built at installation."""
    candidates = [_cached(device_type), _PREBUILT / f"{toolchain.library_stem(device_type)}.abi3.so"]
    return next((path for path in candidates if os.path.isfile(path)), None)


def build(device_type: str, *, force: bool = False) -> Path:
    """Compiles into the cache, unless another process has already done so. Raises ``BuildError`` or ``OSError``."""
    library = _cached(device_type)
    library.parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{library.stem}.build-"
    with FileLock(library.with_suffix(".lock"), timeout=toolchain.BUILD_TIMEOUT_SECONDS):
        if force or not library.exists():
            _delete_abandoned(library.parent.glob(f"{prefix}*"))
            with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent, ignore_cleanup_errors=True) as scratch:
                built = toolchain.compile_library(device_type, Path(scratch), _architectures(device_type))
                with built.open("rb") as file:
                    os.fsync(file.fileno())
                built.replace(library)
    return library


def _delete_abandoned(builds: Iterable[Path]) -> None:
    """Spares recent builds, which another node may be running: on Lustre with localflock, a lock covers one node."""
    for build in builds:
        with suppress(OSError):
            if time.time() - build.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(build, ignore_errors=True)


def _cached(device_type: str) -> Path:
    return directory() / f"{'-'.join([toolchain.library_stem(device_type), *_architectures(device_type)])}.so"


def _architectures(device_type: str) -> list[str]:
    if device_type != "cuda":
        return []
    visible = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return toolchain.cuda_architectures([torch.cuda.get_device_capability(index) for index in visible])
