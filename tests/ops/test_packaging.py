"""From a checkout to an sdist, to a wheel, to working kernels."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from deepspeed_ext.ops import toolchain
from tests.ops.cases import needs_compiler

ROOT = Path(__file__).parents[2]

USE_THE_WHEEL = """
import os
from deepspeed_ext.ops import backend, prepare, toolchain
assert not backend._backends, "importing decided on a back end"
assert toolchain.SOURCES.parent.parent.samefile(os.getcwd())
print(prepare("cpu").library)
"""


def python(code, directory, **environment):
    environment = {**os.environ, "DEEPSPEED_EXT_BUILD_OPS": "", **environment}
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()[-1]


def build(kind, directory, **environment):
    code = f"from setuptools import build_meta; print(build_meta.build_{kind}('dist'))"
    return directory / "dist" / python(code, directory, **environment)


@pytest.fixture
def sdist(tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("deepspeed_ext", "csrc"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, checkout)
    archive = build("sdist", checkout)
    with tarfile.open(archive) as file:
        file.extractall(tmp_path, filter="data")
    return tmp_path / archive.name.removesuffix(".tar.gz")


def test_a_plain_wheel_holds_the_sources_and_needs_no_compiler(sdist):
    wheel = build("wheel", sdist, CXX="no-such-compiler")
    assert wheel.name.endswith("-none-any.whl")
    with zipfile.ZipFile(wheel) as file:
        assert {f"deepspeed_ext/csrc/{path.name}" for path in toolchain.SOURCES.iterdir()} <= set(file.namelist())
        assert {"deepspeed_ext.pth", "_deepspeed_ext_hook.py"} <= set(file.namelist())


@needs_compiler
def test_a_prebuilt_wheel_works_where_there_is_no_compiler(sdist, tmp_path):
    site, cache = tmp_path / "site", tmp_path / "cache"
    with zipfile.ZipFile(build("wheel", sdist, DEEPSPEED_EXT_BUILD_OPS="cpu")) as file:
        file.extractall(site)

    library = python(USE_THE_WHEEL, site, CXX="no-such-compiler", TORCH_EXTENSIONS_DIR=str(cache))
    assert Path(library).parent == site / "deepspeed_ext" / "ops"
    assert not (cache / "deepspeed_ext").exists()
