"""The CUDA kernel's body over a simulated grid, and the CPU kernel's, under AddressSanitizer and UBSan.

UBSan stands in for the GPU's alignment fault: it stops at a 16-byte access to a misaligned address.
"""

import itertools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deepspeed_ext.ops import RunTable, reference, toolchain
from tests.ops.cases import (
    BAD_PERIODS,
    BAD_TOTALS,
    DTYPES,
    KERNELS,
    KEY,
    Case,
    assert_same_bits,
    bits,
    cases,
    needs_compiler,
    rounding_cases,
    seeded,
    strided_cases,
)

pytestmark = needs_compiler

CPU = torch.device("cpu")
ENGINES = ["cuda", "cpu", "cpu-streaming"]


class Simulator:
    def __init__(self, program):
        self.program = program
        self.start()

    def start(self):
        # The leak check needs ptrace, which many containers forbid.
        environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
        self.process = subprocess.Popen([self.program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def run(self, engine, case, *, totals=None, period=None, grid=(0, 0), blocks=(0, 2**62), hidden=(0, 0)):
        """Returns whether the table was accepted, the buffer and the packed tensor."""
        if period is not None:
            totals = torch.as_tensor(period[0], dtype=torch.int32)
        elif totals is None:
            totals = case.table.totals(CPU)
        sizes = (0, 0, 0, 0) if period is None else (1, *period[1:])
        tensors = case.buffer, case.packed
        key = reference.shifted_key(KEY, -hidden[0])
        header = [ENGINES.index(engine), key, KERNELS.index(case.kernel), totals.size(-1), *sizes, *grid, *blocks]
        for tensor, offset, ahead in zip(tensors, (case.buffer_offset, case.packed_offset), hidden, strict=True):
            header += [DTYPES.index(tensor.dtype), len(tensor), offset, ahead]
        for part in (torch.tensor(header), totals, *tensors):
            self.process.stdin.write(bits(part).numpy().tobytes())
        self.process.stdin.flush()

        valid = self.process.stdout.read(1)
        if not valid:
            self.process.communicate()
            self.start()
            pytest.fail("the simulator died; the sanitizer's report is in the captured stderr")
        results = [torch.empty_like(tensor) for tensor in tensors]
        for result in results:
            assert self.process.stdout.readinto(bits(result).numpy()) == result.nbytes
        return valid == b"\1", *results

    def check(self, engine, case, **options):
        valid, buffer, packed = self.run(engine, case, **options)
        assert valid
        case.check(buffer, packed)


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    program = tmp_path_factory.mktemp("simulator") / "simulator"
    flags = ["-std=c++17", "-Og", "-g1", "-Wall", "-Wextra", "-fsanitize=address,undefined", "-fno-sanitize-recover"]
    source = Path(__file__).with_name("simulator.cpp")
    subprocess.run([*toolchain.find_cxx(), *flags, f"-I{toolchain.SOURCES}", source, "-o", program], check=True)
    running = Simulator(program)
    yield running
    running.process.communicate()
    assert running.process.returncode == 0


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_generated_cases_on_any_grid(simulator, engine, kernel):
    @seeded(200 if engine == "cuda" else 80)
    @given(cases(kernel), st.tuples(st.integers(0, 9), st.sampled_from([1, 3, 32, 256])))
    def check(case, grid):
        simulator.check(engine, case, grid=grid)

    check()


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_alignment_of_both_tensors(simulator, kernel):
    selected = (np.arange(8) % 2 == 1).repeat([19, 41, 1, 7, 8, 8, 35, 17])
    for dtypes in itertools.product(DTYPES, DTYPES[:1] if kernel in ("mask", "round") else DTYPES):
        for offsets in itertools.product(range(8), range(8)):
            simulator.check("cuda", Case(kernel, selected, *dtypes, *offsets), grid=(2, 3))


@pytest.mark.parametrize("kernel", KERNELS[:3])  # a rounded value may be what was there already
@pytest.mark.parametrize(
    "lengths",
    [[400_000, 400_000], [4] * 200_000, [200_000, 200_000] + [4] * 100_000],
    ids=["one run", "100,000 runs", "one long run among short ones"],
)
def test_blocks_share_the_work_evenly(simulator, kernel, lengths):
    case = Case(kernel, (np.arange(len(lengths)) % 2 == 1).repeat(lengths), buffer_offset=1)
    simulator.check("cuda", case)

    written = []
    for block in range(5):
        _, buffer, packed = simulator.run("cuda", case, grid=(5, 32), blocks=(block, block + 1))
        written.append(int((bits(buffer) != bits(case.buffer)).sum() + (bits(packed) != bits(case.packed)).sum()))
    # No element is written twice, and a share is off by no more than the ends of one vector.
    assert sum(written) == 400_000
    assert all(abs(count - 80_000) < 4 for count in written)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("far", ["shift", "position"])
def test_offsets_beyond_32_bits(simulator, engine, kernel, far):
    """A vast run or gap goes in front of the case, and only the blocks that lie behind it are run."""
    vast, share = 2**33, 256
    case = Case(kernel, np.arange(1024) % 64 < 32, torch.float16)
    vast_run = (kernel == "mask") == (far == "shift")
    runs = [*([(0, vast)] if vast_run else []), *(case.table.runs + np.array([vast, 0]))]
    first = vast // share if far == "position" else 0
    simulator.check(
        engine,
        case,
        totals=RunTable(runs).totals(CPU),
        grid=(first + 2, share // 8),
        blocks=(first, first + 2),
        hidden=(vast, vast if vast_run else 0),
    )


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(DTYPES, 2)), ids=str)
def test_the_portable_conversions_round_as_torch_does(simulator, source, target):
    values = rounding_cases(source)
    case = Case("gather", np.ones(len(values), dtype=bool), source, target)
    case.buffer = values
    assert_same_bits(simulator.run("cuda", case)[2], values.to(target), any_nan=True)


@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_stochastic_rounding_around_every_turning_point(simulator, engine, dtype):
    values = rounding_cases(torch.float32)
    case = Case("round", np.ones(len(values), dtype=bool), dtype)
    case.packed = values
    simulator.check(engine, case)


@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize("kernel", KERNELS)
def test_bad_totals_are_reported_and_stay_in_bounds(simulator, engine, kernel):
    case = Case(kernel, np.arange(20) < 6)
    for name, totals in BAD_TOTALS.items():
        assert not simulator.run(engine, case, totals=torch.tensor(totals))[0], name


@pytest.mark.parametrize("kernel", KERNELS)
def test_corrupted_totals_are_accepted_only_if_still_valid(simulator, kernel):
    case = Case(kernel, np.arange(600) % 50 < 23, torch.float16)
    entry = st.integers(-5, 700) | st.sampled_from([-(2**63), -(2**40), 2**40, 2**63 - 1])

    @seeded(200)
    @given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, len(case.table)), entry), min_size=1, max_size=3))
    def check(edits):
        kept, skipped = rows = case.table.totals(CPU).tolist()
        for row, column, value in edits:
            rows[row][column] = value
        valid = all(row[0] == 0 and row == sorted(row) for row in rows) and kept[-1] + skipped[-1] <= 600
        valid &= kernel == "mask" or kept[-1] == case.table.numel
        assert simulator.run("cuda", case, totals=torch.tensor(rows), grid=(3, 4))[0] == valid

    check()


@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize("kernel", KERNELS)
def test_generated_strided_cases_on_any_grid(simulator, engine, kernel):
    @seeded(150)
    @given(strided_cases(kernel), st.tuples(st.integers(0, 9), st.sampled_from([1, 3, 32, 256])))
    def check(case, grid):
        # The kernels get the buffer from its first selected element to its last.
        table, period, is_mask = case.table, case.table.period, kernel == "mask"
        case.selected, case.buffer = case.selected[table.begin : table.end], case.buffer[table.begin : table.end]
        first = (table.origin + table.begin) % (period.units * period.width) if is_mask else table.first % period.numel
        arguments = (period.entries(CPU, as_flags=is_mask), period.units, period.width, first)
        simulator.check(engine, case, period=arguments, grid=grid)

    check()


@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize("kernel", KERNELS)
def test_bad_periods_are_reported_and_stay_in_bounds(simulator, engine, kernel):
    case = Case(kernel, np.arange(20) < 6)
    for name, period in BAD_PERIODS.items():
        if kernel != "mask" or len(period[0]) != period[1]:  # any flags are valid, if each unit has one
            assert not simulator.run(engine, case, period=period)[0], name


@pytest.mark.parametrize("kernel", KERNELS[1:])
def test_strided_positions_beyond_32_bits(simulator, kernel):
    """Every second element of a vast buffer is chosen, and only the last thread is run."""
    case, vast = Case(kernel, np.arange(512) % 2 == 0, torch.float16), 2**33
    threads = vast // 256 + 1
    options = {"grid": (threads, 1), "blocks": (threads - 1, threads), "hidden": (2 * vast, vast)}
    simulator.check("cpu", case, period=([0], 2, 1, 0), **options)
    options = {"grid": (vast + 256, 1), "blocks": (vast, vast + 256), "hidden": (2 * vast, vast)}
    simulator.check("cuda", case, period=([0], 2, 1, 0), **options)
