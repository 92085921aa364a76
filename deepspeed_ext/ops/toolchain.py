"""Compiles ``csrc`` into one shared library for each device type.

``setup.py`` runs this file by its path, before the package or its dependencies are installed. The file therefore
imports only the standard library, and finds torch without importing it.
"""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

DEVICE_TYPES = ("cpu", "cuda")
BUILD_TIMEOUT_SECONDS = 600

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the sources inside the package. A checkout, and so an editable install, holds them beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_STABLE_ABI_2_10 = "-DTORCH_TARGET_VERSION=0x020a000000000000"
# Nothing reads the floating-point status, and a loop that must preserve it cannot be vectorized. No value changes.
_CXX_FLAGS = ["-std=c++17", "-O3", "-fno-trapping-math", "-fPIC", "-fvisibility=hidden", _STABLE_ABI_2_10]
_NVCC_FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"]
_DEFAULT_ARCHITECTURES = ("8.0", "9.0+PTX")


class BuildError(Exception):
    """A tool is missing or failed. The message's first line gives the cause, and the tool's output follows."""


def library_stem(device_type: str) -> str:
    """Returns a file name that changes with the sources and this file, so that a stale library is never found.

    The name leaves out the version of torch, since the stable ABI lets one library serve every version.
    """
    sources = sorted(path for path in SOURCES.glob("*") if path.suffix in (".h", ".cpp", ".cu"))
    digest = hashlib.sha256(platform.machine().encode())
    for path in [*sources, Path(__file__)]:
        digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return f"_{device_type}_{digest.hexdigest()[:16]}"


def cuda_architectures(capabilities: Sequence[tuple[int, int]] = ()) -> list[str]:
    """Returns ``TORCH_CUDA_ARCH_LIST`` if it is set, else the given capabilities, else Ampere and later."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    return listed or sorted({f"{major}.{minor}" for major, minor in capabilities}) or list(_DEFAULT_ARCHITECTURES)


def find_cxx() -> list[str] | None:
    """Returns the command of the C++ compiler. ``CXX`` may hold several words, as in ``ccache g++``."""
    program, *arguments = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    path = shutil.which(program)
    return [os.path.abspath(path), *arguments] if path else None


def find_nvcc() -> list[str] | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    path = (
        shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    return [os.path.abspath(path)] if path else None


def find_ninja() -> list[str] | None:
    path = shutil.which("ninja")
    if path is None and importlib.util.find_spec("ninja"):
        # The ninja package's program is not on PATH when the environment was never activated.
        path = shutil.which("ninja", path=importlib.import_module("ninja").BIN_DIR)
    return [os.path.abspath(path)] if path else None


def torch_directory() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BuildError("torch was not found; install it first, and give pip --no-build-isolation")
    return Path(spec.origin).parent


def default_device_types() -> tuple[str, ...]:
    """Returns the device types that the installed torch was built for."""
    return DEVICE_TYPES if (torch_directory() / "lib" / "libtorch_cuda.so").exists() else ("cpu",)


def compile_library(device_type: str, directory: Path, architectures: Sequence[str] = ()) -> Path:
    """Builds in ``directory``, which no other process may use, and returns the path of the library."""
    if device_type not in default_device_types():
        raise BuildError("this torch was built without CUDA")
    run_ninja(directory, build_steps(device_type, architectures), "library.so")
    return directory / "library.so"


def build_steps(device_type: str, architectures: Sequence[str] = ()) -> dict[str, tuple[list[str], list[str]]]:
    """Maps each output to the outputs that it depends on and the command that builds it."""
    cxx = _required(find_cxx(), "no C++ compiler was found; install one, or set CXX")
    torch = torch_directory()
    compile_ops = [*cxx, *_CXX_FLAGS, "-isystem", str(torch / "include"), "-c", str(SOURCES / f"{device_type}_ops.cpp")]
    # No rpath is needed: importing torch has loaded these libraries by the time ours is.
    link = ["-shared", f"-L{torch / 'lib'}", "-ltorch_cpu"]
    if device_type == "cpu":
        return {"ops.o": ([], compile_ops), "library.so": (["ops.o"], [*cxx, "ops.o", *link])}

    nvcc = _required(find_nvcc(), "nvcc was not found; install the CUDA toolkit, or set CUDA_HOME")
    nvcc = [*nvcc, *_gencode_flags(architectures or cuda_architectures())]
    # nvcc links the CUDA runtime statically, so the toolkit need not match the one that torch was built with.
    objects = ["ops.o", "launch.o"]
    return {
        "ops.o": ([], [*compile_ops, "-DUSE_CUDA"]),
        "launch.o": ([], [*nvcc, *_NVCC_FLAGS, "-c", str(SOURCES / "cuda_launch.cu")]),
        "library.so": (objects, [*nvcc, *objects, *link, "-ltorch_cuda"]),
    }


def run_ninja(directory: Path, steps: dict[str, tuple[list[str], list[str]]], *targets: str) -> None:
    ninja = _required(find_ninja(), "ninja was not found; pip install ninja")
    lines = ["rule run", "  command = $words -o $out"]
    for output, (inputs, command) in steps.items():
        lines += [f"build {output}: run {' '.join(inputs)}", f"  words = {shlex.join(command).replace('$', '$$')}"]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
    try:
        subprocess.run(
            [*ninja, *targets],
            cwd=directory,
            check=True,
            timeout=BUILD_TIMEOUT_SECONDS,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except subprocess.CalledProcessError as error:
        raise BuildError(f"the build failed\n{error.output.decode(errors='replace')}") from None
    except subprocess.TimeoutExpired:
        raise BuildError(f"the build took more than {BUILD_TIMEOUT_SECONDS} seconds") from None


def _gencode_flags(architectures: Sequence[str]) -> list[str]:
    flags = []
    for architecture in architectures:
        number = architecture.removesuffix("+PTX").replace(".", "")
        if not number.rstrip("af").isdigit():
            raise BuildError(f"TORCH_CUDA_ARCH_LIST must hold numbers such as 8.0 or 9.0+PTX, not {architecture!r}")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if architecture.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def _required(command: list[str] | None, otherwise: str) -> list[str]:
    if command is None:
        raise BuildError(otherwise)
    return command
