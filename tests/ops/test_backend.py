"""Finding, building and giving up on the compiled kernels."""

import json
import multiprocessing
import os
import shlex
import shutil
import signal
import sys
import time
import warnings

import pytest
import torch

from deepspeed_ext import cli, ops
from deepspeed_ext.errors import ConfigError, DeepSpeedExtWarning
from deepspeed_ext.ops import RunTable, backend, cache, library, reference, selfcheck, toolchain
from tests.ops.cases import needs_compiler

# Stands in for the compiler where only the build's protocol is under test: it logs the call, waits while `hold`
# exists, and writes its output.
FAKE_COMPILER = """
for output; do :; done
echo "$$ $output" >> {calls}
while [ -e {hold} ]; do sleep 0.02; done
echo built > "$output"
"""


class FakeCompiler:
    def __init__(self, directory):
        self.log, self.hold, self.script = directory / "calls", directory / "hold", directory / "cxx"
        self.log.touch()
        self.script.write_text(FAKE_COMPILER.format(calls=shlex.quote(str(self.log)), hold=shlex.quote(str(self.hold))))

    def calls(self):
        return [line.split()[1] for line in self.log.read_text().splitlines()]

    def wait_for_a_call(self):
        deadline = time.monotonic() + 60
        while not self.calls():
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def undecided(monkeypatch):
    monkeypatch.setattr(backend, "_backends", {})
    monkeypatch.delenv(backend.MODE_VARIABLE, raising=False)


@pytest.fixture
def cold(undecided, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "a cache"))
    monkeypatch.setattr(cache, "_PREBUILT", tmp_path)


@pytest.fixture
def compiler(cold, tmp_path, monkeypatch):
    directory = tmp_path / "odd $name"
    directory.mkdir()
    fake = FakeCompiler(directory)
    monkeypatch.setenv("CXX", shlex.join(["sh", str(fake.script)]))
    yield fake
    fake.hold.unlink(missing_ok=True)


def start_build():
    process = multiprocessing.get_context("fork").Process(target=cache.build, args=("cpu",), daemon=True)
    process.start()
    return process


def masked():
    buffer = torch.ones(5)
    ops.mask(buffer, RunTable([(0, 1), (3, 1)]))
    return buffer.tolist()


def assert_falls_back_with_one_warning(reason):
    with pytest.warns(DeepSpeedExtWarning, match=reason) as caught:
        results = [masked(), masked()]
    assert results == [[1, 0, 0, 1, 0]] * 2
    assert len(caught) == 1
    assert not ops.prepare("cpu").compiled


def test_ranks_that_start_together_build_once(compiler):
    compiler.hold.touch()
    ranks = [start_build() for _ in range(4)]
    compiler.wait_for_a_call()
    assert cache.find("cpu") is None
    compiler.hold.unlink()
    for rank in ranks:
        rank.join()

    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert compiler.calls() == ["ops.o", "library.so"]
    assert cache.find("cpu").read_text() == "built\n"


def test_a_killed_build_does_not_block_the_next(compiler, monkeypatch, tmp_path):
    compiler.hold.touch()
    killed = start_build()
    compiler.wait_for_a_call()
    os.kill(killed.pid, signal.SIGKILL)
    killed.join()
    assert cache.find("cpu") is None

    # Its ninja and compiler are still running, as they would be after a kill by the launcher.
    monkeypatch.setenv("CXX", shlex.join(["sh", str(FakeCompiler(tmp_path).script)]))
    assert cache.build("cpu").read_text() == "built\n"

    # Where a lock holds on one node alone, it could as well be another node's build that is still running.
    (leftover,) = (path for path in cache.directory().iterdir() if path.is_dir())
    os.utime(leftover, (0, 0))
    cache.build("cpu", force=True)
    assert not leftover.exists()


def test_an_edit_of_the_sources_takes_effect(compiler, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "SOURCES", shutil.copytree(toolchain.SOURCES, tmp_path / "csrc"))
    before = cache.build("cpu")
    assert cache.find("cpu") == before

    with (toolchain.SOURCES / "table.h").open("a") as header:
        header.write("// edited\n")
    assert cache.find("cpu") is None
    assert cache.build("cpu") != before


def test_the_build_command_rebuilds(compiler, capsys):
    assert [cli.main(["build", "--device", "cpu"]) for _ in range(2)] == [0, 0]
    assert compiler.calls().count("library.so") == 2
    assert str(cache.find("cpu")) in capsys.readouterr().out


def test_the_build_command_shows_the_compilers_error(compiler, capsys):
    compiler.script.write_text("echo 'table.h:1: no such luck'; exit 1")
    assert cli.main(["build", "--device", "cpu"]) == 1
    assert "no such luck" in capsys.readouterr().err


def test_no_compiler(cold, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_falls_back_with_one_warning(r"no C\+\+ compiler")


def test_a_failing_compiler(compiler):
    compiler.script.write_text("echo 'no such luck'; exit 1")
    assert_falls_back_with_one_warning("no such luck")


def test_a_library_that_does_not_load(compiler):
    assert_falls_back_with_one_warning("file too short")


def test_a_cache_that_cannot_be_written(compiler, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(compiler.log))
    assert_falls_back_with_one_warning("Not a directory")


def test_a_build_that_never_ends_elsewhere(compiler, monkeypatch):
    compiler.hold.touch()
    stuck = start_build()
    compiler.wait_for_a_call()
    monkeypatch.setattr(toolchain, "BUILD_TIMEOUT_SECONDS", 0.1)
    assert_falls_back_with_one_warning("lock")
    compiler.hold.unlink()
    stuck.join()


@needs_compiler
@pytest.mark.parametrize("kernel", ["mask", "gather", "scatter"])
def test_a_kernel_that_gives_wrong_results_is_not_used(undecided, monkeypatch, kernel):
    def one_element_off(*tensors):
        getattr(reference, kernel)(*tensors)
        tensors[0 if kernel == "mask" else 2][-1] = 3

    monkeypatch.setattr(library, kernel, one_element_off)
    assert_falls_back_with_one_warning(f"compiled {kernel} .* WRONG RESULTS")


def test_the_self_check_ignores_and_keeps_the_callers_state():
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            assert selfcheck.first_difference(torch.device("cpu")) is None
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


def test_choosing_the_reference_builds_nothing_and_does_not_warn(compiler, monkeypatch):
    monkeypatch.setenv(backend.MODE_VARIABLE, "reference")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert masked() == [1, 0, 0, 1, 0]
    assert compiler.calls() == []


def test_other_device_types_use_the_reference(compiler):
    table = RunTable([(0, 1), (3, 1)])
    ops.gather(torch.empty(5, device="meta"), table, torch.empty(2, device="meta"))
    assert backend._backends == {"meta": backend.KernelChoice(None, "there are no compiled kernels for meta")}


def test_an_unknown_mode_raises(undecided, monkeypatch, capsys):
    monkeypatch.setenv(backend.MODE_VARIABLE, "fast")
    with pytest.raises(ConfigError, match="'fast'"):
        ops.prepare("cpu")
    assert cli.main(["report"]) == 1
    assert "'fast'" in capsys.readouterr().err


def test_the_report_says_why_the_reference_is_used(cold, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("COLUMNS", "200")
    assert cli.main(["report"]) == 0
    assert "reference: no C++ compiler was found" in capsys.readouterr().out


@needs_compiler
def test_the_report_names_the_library_in_use(undecided, capsys):
    assert cli.main(["report", "--json"]) == 0
    cpu = json.loads(capsys.readouterr().out)["kernels"]["cpu"]
    assert (cpu["backend"], cpu["library"]) == ("compiled", str(cache.find("cpu")))


def test_ninja_is_found_outside_the_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert toolchain.find_ninja()[0].startswith(sys.prefix)


def test_cuda_architectures(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    assert toolchain.cuda_architectures() == ["8.0", "9.0+PTX"]
    assert toolchain.cuda_architectures([(9, 0), (8, 6), (9, 0)]) == ["8.6", "9.0"]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0a 12.0+PTX")
    assert [flag.rpartition("=")[2] for flag in toolchain._gencode_flags(toolchain.cuda_architectures([(7, 5)]))] == [
        "sm_80",
        "sm_90a",
        "sm_120",
        "compute_120",
    ]
    with pytest.raises(toolchain.BuildError, match="Ampere"):
        toolchain._gencode_flags(["Ampere"])
