"""Ships ``csrc`` and the start-up hook and, with ``DEEPSPEED_EXT_BUILD_OPS`` set, compiles the kernels."""

import importlib.util
import os
import shutil
from pathlib import Path
from types import ModuleType

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError


def load_toolchain() -> ModuleType:
    """By its path, as importing the package needs dependencies that may not be installed yet."""
    spec = importlib.util.spec_from_file_location("toolchain", Path(__file__).parent / "deepspeed_ext/ops/toolchain.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


toolchain = load_toolchain()


class Kernels(Extension):
    """A library for torch to load. It does not use Python's API, so it is named for no Python version."""

    def __init__(self, device_type: str) -> None:
        super().__init__(f"deepspeed_ext.ops.{toolchain.library_stem(device_type)}", [], py_limited_api=True)
        self.device_type = device_type


class BuildKernels(build_ext):
    def build_extension(self, ext: Kernels) -> None:
        try:
            library = toolchain.compile_library(ext.device_type, Path(self.build_temp, ext.name))
        except toolchain.BuildError as error:
            raise CompileError(f"{ext.device_type} kernels: {error}") from None
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, target)


class BuildWithHook(build_py):
    """Python reads ``.pth`` files only at the top of site-packages, so the hook goes beside the package."""

    def run(self) -> None:
        super().run()
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        for name in ("deepspeed_ext.pth", "_deepspeed_ext_hook.py"):
            self.copy_file(f"deepspeed_ext/cli/bootstrap/{name}", top)


def requested_device_types() -> tuple[str, ...]:
    request = os.environ.get("DEEPSPEED_EXT_BUILD_OPS") or "0"
    if request in toolchain.DEVICE_TYPES:
        return (request,)
    if request not in ("0", "1"):
        raise SystemExit(f"DEEPSPEED_EXT_BUILD_OPS must be 0, 1, cpu or cuda, not {request!r}")
    try:
        return toolchain.default_device_types() if request == "1" else ()
    except toolchain.BuildError as error:
        raise SystemExit(f"DEEPSPEED_EXT_BUILD_OPS: {error}") from None


setup(
    packages=[*find_packages(include=["deepspeed_ext*"]), "deepspeed_ext.csrc"],
    package_dir={"deepspeed_ext": "deepspeed_ext", "deepspeed_ext.csrc": "csrc"},
    package_data={"deepspeed_ext": ["py.typed"], "deepspeed_ext.csrc": ["*.h", "*.cpp", "*.cu"]},
    ext_modules=[Kernels(device_type) for device_type in requested_device_types()],
    cmdclass={"build_ext": BuildKernels, "build_py": BuildWithHook},
)
