"""Compiles the device on first use, into a cache outside the tree."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")


def library(source=SOURCE):
    """The path of the compiled source.

    The library is renamed into place, so one that exists is complete. The lock only keeps processes from repeating the
    work, and the operating system releases it when its owner dies.
    """
    path = _cache() / f"{_key(source)}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _compile(source, path)
    return path


def _cache():
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "deepspeed_ext_simulated_device"


def _key(source):
    """The device uses torch's internal C++ interface, so a library serves only the build that it was compiled for."""
    target = (torch.__version__, torch.version.git_version, platform.machine(), platform.libc_ver())
    return hashlib.sha256(source.read_bytes() + Path(__file__).read_bytes() + repr(target).encode()).hexdigest()[:16]


def _compile(source, path):
    prefix = f"{path.stem}.build-"
    for abandoned in path.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        command = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++20", "-O1", "-shared", "-fPIC"]
        command += ["-DNDEBUG"]  # as in torch's own build, for some of its classes have more fields without it
        command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", f"-I{root / 'include'}"]
        # There is no run-time search path: torch has loaded its libraries already, from whichever environment it is in.
        command += [str(source), "-o", str(built), f"-L{root / 'lib'}", "-ltorch_cpu", "-lc10"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"The simulated device does not compile:\n{shlex.join(command)}\n{result.stderr}")
        built.replace(path)
