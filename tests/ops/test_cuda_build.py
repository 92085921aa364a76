"""What nvcc can tell about the CUDA kernels without a GPU."""

import os
import re
import subprocess

import pytest
import torch

from deepspeed_ext.ops import cache, toolchain
from tests.ops.cases import needs_compiler, needs_nvcc

pytestmark = [needs_compiler, needs_nvcc]

KERNEL_COUNT = 3 + 2 * 3 * 3 + 2  # mask for each dtype; gather and scatter for each pair; round to two


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """The real recipe, short of the link, keeping nvcc's intermediate files and making warnings errors."""
    directory = tmp_path_factory.mktemp("cuda")
    steps = toolchain.build_steps("cuda", ["8.0", "9.0"])
    steps["launch.o"][1].extend(["--keep", "--Werror=all-warnings", "-Xptxas=--warn-on-local-memory-usage"])
    toolchain.run_ninja(directory, steps, "launch.o", "ops.o")
    return directory


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles_to_16_byte_accesses(build, architecture):
    assert list(build.glob(f"*{architecture}.cubin"))
    (ptx,) = build.glob(f"*compute_{architecture}.ptx")
    entries = ptx.read_text().split(".entry ")[1:]
    # A strided kernel's threads take single elements, which the warp coalesces.
    strided = [kernel for kernel in entries if "StridedJob" in kernel.partition("(")[0]]
    kernels = [kernel for kernel in entries if kernel not in strided]
    wide = r"\.global(\.nc)?\.(v4\.[fub]32|v2\.[fub]64)"

    assert len(kernels) == len(strided) == KERNEL_COUNT
    assert all(re.search("st" + wide, kernel) for kernel in kernels)
    assert sum(bool(re.search("ld" + wide, kernel)) for kernel in kernels) == KERNEL_COUNT - 3  # mask reads no data
    assert all("__assertfail" in kernel for kernel in entries)


def test_the_objects_call_for_the_guard_and_the_stream_but_never_wait(build):
    needed = subprocess.run(["nm", "-u", "ops.o", "launch.o"], cwd=build, check=True, capture_output=True, text=True)
    for symbol in ("aoti_torch_create_device_guard", "aoti_torch_get_current_cuda_stream", "cudaGetLastError"):
        assert symbol in needed.stdout
    assert not re.search("Synchronize|Memcpy|cudaMalloc", needed.stdout)


def test_a_failed_launch_is_reported(build):
    (build / "main.cpp").write_text(
        '#include <cstdio>\n#include "cuda_launch.h"\n'
        "int main() { const char* failure = dsx::cuda::launch(dsx::Job<dsx::Table>{}, nullptr);\n"
        'puts(failure ? failure : "launched"); }\n'
    )
    subprocess.run(
        [*toolchain.find_nvcc(), f"-I{toolchain.SOURCES}", "-std=c++17", "main.cpp", "launch.o"], cwd=build, check=True
    )
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    assert "CUDA" in subprocess.run([build / "a.out"], env=no_gpu, check=True, capture_output=True, text=True).stdout


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_the_library_links_loads_and_registers():
    torch.ops.load_library(str(cache.build("cuda")))
    for name in (f"{op}{kind}" for op in ("mask", "gather", "scatter", "round") for kind in ("", "_strided")):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"deepspeed_ext::{name}", "CUDA")
