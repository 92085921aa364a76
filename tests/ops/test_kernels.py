"""The public functions and the torch ops, on every back end that this machine has."""

import hashlib
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deepspeed_ext import ops
from deepspeed_ext.ops import OperandError, RunTable, RunTableError, backend, library, reference
from tests.ops.cases import (
    BAD_TOTALS,
    DTYPES,
    KERNELS,
    KEY,
    Case,
    assert_same_bits,
    cases,
    needs_compiler,
    random_bits,
    rounding_cases,
    seeded,
    strided_case,
    strided_cases,
    table_of,
)

CPU = torch.device("cpu")
TWO_RUNS = RunTable([(2, 3), (7, 3)])
MARGIN = 64

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
COMPILED = [pytest.param("cpu", marks=needs_compiler), pytest.param("cuda", marks=needs_gpu)]


def compiled(device_type):
    state = ops.prepare(device_type)
    assert state.compiled, state.reason
    return torch.empty(0, device=device_type).device


@pytest.fixture(scope="class", params=["reference", *COMPILED])
def device(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "reference":
            patch.setitem(backend._backends, "cpu", backend.KernelChoice(None, "under test"))
            yield CPU
        else:
            yield compiled(request.param)


@pytest.fixture(scope="class", params=COMPILED)
def compiled_device(request):
    return compiled(request.param)


def arguments(kernel, buffer, table, packed):
    if kernel == "round":
        return packed, table, buffer, KEY
    return {"mask": (buffer, table), "gather": (buffer, table, packed), "scatter": (packed, table, buffer)}[kernel]


def public(kernel):
    return ops.scatter_rounded if kernel == "round" else getattr(ops, kernel)


def run_and_check(case, device, *, as_op=False):
    """The tensors are views with a margin on both sides, which must come back untouched."""
    wholes, views = [], []
    for values, offset in ((case.buffer, case.buffer_offset), (case.packed, case.packed_offset)):
        wholes.append(torch.full((2 * MARGIN + offset + len(values),), 7, dtype=values.dtype, device=device))
        views.append(wholes[-1][MARGIN + offset : -MARGIN].copy_(values))

    function = getattr(library, case.kernel) if as_op else public(case.kernel)
    function(*arguments(case.kernel, views[0], case.table.totals(device) if as_op else case.table, views[1]))

    case.check(*views)
    for whole, view in zip(wholes, views, strict=True):
        view.fill_(7)
        assert (whole == 7).all()


class TestEveryBackend:
    @pytest.mark.parametrize("kernel", KERNELS)
    def test_generated_cases(self, device, kernel):
        seeded(200)(given(cases(kernel))(lambda case: run_and_check(case, device)))()

    @pytest.mark.parametrize("kernel", KERNELS)
    def test_generated_strided_cases(self, device, kernel):
        seeded(150)(given(strided_cases(kernel))(lambda case: run_and_check(case, device)))()

    @pytest.mark.parametrize("kernel", KERNELS)
    def test_many_rows_share_one_period_among_threads(self, device, kernel):
        case = strided_case(kernel, np.random.default_rng(0).random(577) < 0.5, 1, 100, 577 * 900 - 3, torch.bfloat16)
        assert case.table.period.entries(CPU).nbytes <= 4 * 577
        threads = torch.get_num_threads()
        torch.set_num_threads(3)
        try:
            run_and_check(case, device)
        finally:
            torch.set_num_threads(threads)

    @pytest.mark.parametrize(
        ("dtype", "digest"), [(torch.bfloat16, "1c8e354f27427cf5"), (torch.float16, "472c182a9dc16bc8")], ids=str
    )
    def test_stochastic_rounding_never_changes(self, device, dtype, digest):
        """A run that resumes under a later release must round as it would have."""
        values, buffer = torch.arange(-50_000, 50_000) / 16387, torch.empty(100_000, dtype=dtype, device=device)
        ops.scatter_rounded(values.to(device), RunTable([(0, 100_000)]), buffer, key=77, origin=2**33)
        assert hashlib.sha256(buffer.cpu().view(torch.uint8).numpy()).hexdigest().startswith(digest)

    @pytest.mark.parametrize("kernel", KERNELS[:3])
    def test_dtypes_that_the_compiled_kernels_lack(self, device, kernel):
        selected = np.arange(100) % 7 < 3
        pairs = [(torch.float64, torch.float32), (torch.float32, torch.float64), (torch.int64, torch.int32)]
        for buffer_dtype, packed_dtype in pairs:
            run_and_check(Case(kernel, selected, buffer_dtype, packed_dtype), device)
            run_and_check(strided_case(kernel, selected[:7], 1, 2, 99, buffer_dtype, packed_dtype), device)

    def test_the_ranks_together_cover_the_selected_rows(self, device):
        @seeded(100)
        @given(
            st.lists(st.booleans(), min_size=1, max_size=30),
            st.lists(st.integers(1, 9), max_size=2),
            st.integers(1, 8),
            st.sampled_from(DTYPES),
        )
        def check(rows, row_shape, world_size, dtype):
            rows = torch.tensor(rows)
            full = random_bits(len(rows) * int(np.prod(row_shape)), dtype).nan_to_num().view(-1, *row_shape)
            padding = (0, -full.numel() % world_size)
            shards = torch.nn.functional.pad(full.flatten(), padding).view(world_size, -1).to(device)
            selected = np.pad(rows.numpy().repeat(full[0].numel()), padding).reshape(world_size, -1)

            masters = []
            for shard, table in zip(shards, map(table_of, selected), strict=True):
                masters.append(torch.empty(table.numel, device=device))
                ops.gather(shard, table, masters[-1])
                ops.scatter(-masters[-1], table, shard)
                ops.mask(shard, table)

            expected = torch.zeros_like(full)
            expected[rows] = -full[rows]
            assert_same_bits(torch.cat(masters), full[rows].flatten().float())
            assert_same_bits(shards.flatten()[: full.numel()], expected.flatten())

        check()

    @pytest.mark.parametrize("kernel", KERNELS)
    def test_a_hundred_thousand_runs(self, device, kernel):
        lengths = np.random.default_rng(0).integers(1, 9, size=200_000)
        case = Case(kernel, (np.arange(len(lengths)) % 2 == 1).repeat(lengths), torch.bfloat16, buffer_offset=1)
        assert len(case.table) == 100_000
        run_and_check(case, device)

    @pytest.mark.parametrize("runs", [[(2, 6)], [(2, 3), (7, 3)]])
    def test_autograd_records_nothing_but_notices_the_write(self, device, runs):
        for kernel in KERNELS:
            buffer = torch.ones(12, dtype=torch.bfloat16, device=device, requires_grad=True)
            packed = torch.ones(6, device=device, requires_grad=True)
            written = packed if kernel == "gather" else buffer
            loss = written.square().sum()
            public(kernel)(*arguments(kernel, buffer, RunTable(runs), packed))
            assert written.is_leaf
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()

    def test_inference_tensors(self, device):
        with torch.inference_mode():
            run_and_check(Case("scatter", np.arange(20) % 3 == 0), device)


class TestCompiledOps:
    @pytest.mark.parametrize("kernel", KERNELS)
    def test_generated_cases(self, compiled_device, kernel):
        """Unlike the public functions, the ops take tables of one run or none to the kernels too."""
        seeded(100)(given(cases(kernel))(lambda case: run_and_check(case, compiled_device, as_op=True)))()

    @pytest.mark.parametrize("kernel", KERNELS)
    def test_the_public_functions_reach_the_compiled_kernel(self, compiled_device, kernel, monkeypatch):
        for helper in ("_split", "_chunks", "_round_at"):
            monkeypatch.setattr(reference, helper, lambda *_: pytest.fail("the reference ran"))
        run_and_check(Case(kernel, np.arange(20) % 3 == 0), compiled_device)
        run_and_check(strided_case(kernel, np.arange(3) == 0, 1, 0, 20), compiled_device)

    @pytest.mark.parametrize("kernel", KERNELS)
    def test_opcheck(self, compiled_device, kernel):
        buffer = torch.randn(12, device=compiled_device).bfloat16()
        packed = torch.randn(6, device=compiled_device)
        results = torch.library.opcheck(
            getattr(library, kernel), arguments(kernel, buffer, TWO_RUNS.totals(compiled_device), packed)
        )
        assert set(results.values()) == {"SUCCESS"}

    @pytest.mark.parametrize(("source", "target"), list(itertools.permutations(DTYPES, 2)), ids=str)
    def test_rounding_is_torchs(self, compiled_device, source, target):
        values = rounding_cases(source)
        packed = torch.empty(len(values), dtype=target, device=compiled_device)
        library.gather(values.to(compiled_device), RunTable([(0, len(values))]).totals(compiled_device), packed)
        assert_same_bits(packed, values.to(target), any_nan=True)

    @pytest.mark.parametrize("kernel", KERNELS)
    @pytest.mark.parametrize("threads", [1, 3])
    def test_a_job_large_enough_for_threads_and_streaming_stores(self, compiled_device, kernel, threads):
        selected = (np.random.default_rng(0).random(9000) < 0.5).repeat(1001)
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            run_and_check(Case(kernel, selected, torch.bfloat16, torch.float32, 3, 1), compiled_device)
        finally:
            torch.set_num_threads(before)


@needs_compiler
def test_offsets_beyond_32_bits(tmp_path):
    compiled("cpu")
    far = 2**32 + 5
    # A sparse file: only the pages that are touched exist.
    buffer = torch.from_file(str(tmp_path / "buffer"), shared=True, size=far + 50, dtype=torch.float16)
    (tmp_path / "buffer").unlink()
    table, values, packed = RunTable([(3, 2), (far, 40)]), torch.arange(1.0, 43), torch.empty(42)

    ops.scatter(values, table, buffer)
    ops.gather(buffer, table, packed)
    assert buffer[far : far + 40].tolist() == values[2:].tolist()
    assert torch.equal(packed, values)

    ops.mask(buffer, RunTable([(0, far + 1), (far + 3, 1)]))
    assert buffer[far : far + 5].tolist() == [3, 0, 0, 6, 0]
    assert buffer[3:5].tolist() == [1, 2]


@needs_gpu
def test_cuda_kernels_use_the_current_stream_and_do_not_synchronize():
    device = compiled("cuda")
    buffer, packed = torch.zeros(12, device=device), torch.zeros(6, device=device)
    ops.gather(buffer, TWO_RUNS, packed)
    torch.cuda.synchronize()

    # A capture sees only its own stream, and fails on any synchronization.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.gather(buffer, TWO_RUNS, packed)
    buffer.fill_(2)
    graph.replay()
    assert packed.tolist() == [2] * 6


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_cuda_kernels_run_on_the_device_of_their_tensors():
    compiled("cuda")
    with torch.cuda.device(0):
        run_and_check(Case("gather", np.arange(20) % 3 == 0), torch.device("cuda", 1))
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("kernel", KERNELS[:3])
@pytest.mark.parametrize("runs", [[], [(0, 12)], [(2, 6)]])
def test_one_run_or_none_needs_no_back_end(kernel, runs, monkeypatch):
    monkeypatch.setattr(backend, "_backends", {})
    selected = np.zeros(12, dtype=bool)
    for offset, length in runs:
        selected[offset : offset + length] = True
    run_and_check(Case(kernel, selected, torch.bfloat16), CPU)
    assert backend._backends == {}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", BAD_TOTALS)
@needs_compiler
def test_bad_totals_raise_before_any_write(kernel, name):
    compiled("cpu")
    buffer, packed = torch.ones(20, dtype=torch.float16), torch.full((6,), 2.0)
    with pytest.raises(RuntimeError, match="out of order"):
        getattr(library, kernel)(*arguments(kernel, buffer, torch.tensor(BAD_TOTALS[name]), packed))
    assert (buffer.tolist(), packed.tolist()) == ([1] * 20, [2] * 6)


@pytest.mark.parametrize("kernel", ["gather", "scatter"])
class TestBadOperands:
    @pytest.mark.parametrize(
        ("buffer", "packed", "error", "message"),
        [
            (torch.ones(9), torch.ones(6), RunTableError, "end at 10"),
            (torch.ones(12), torch.ones(7), RunTableError, "hold 6"),
            (torch.ones(3, 4), torch.ones(6), OperandError, "one-dimensional"),
            (torch.ones(12), torch.ones(12)[::2], OperandError, "contiguous"),
            (torch.ones(12), torch.ones(6, device="meta"), OperandError, "meta"),
            (shared := torch.ones(12), shared[5:11], OperandError, "overlaps"),
        ],
    )
    def test_public_functions(self, kernel, buffer, packed, error, message):
        with pytest.raises(error, match=message):
            public(kernel)(*arguments(kernel, buffer, TWO_RUNS, packed))

    @needs_compiler
    @pytest.mark.parametrize(
        ("buffer", "totals", "packed", "message"),
        [
            (torch.ones(9), TWO_RUNS.totals(CPU), torch.ones(6), "does not fit"),
            (torch.ones(12), TWO_RUNS.totals(CPU), torch.ones(5), "does not fit"),
            (torch.ones(24)[::2], TWO_RUNS.totals(CPU), torch.ones(6), "contiguous"),
            (torch.ones(12).double(), TWO_RUNS.totals(CPU), torch.ones(6), "float32"),
            (shared := torch.ones(12), TWO_RUNS.totals(CPU), shared[5:11], "overlap"),
            (torch.ones(12), TWO_RUNS.totals(CPU).int(), torch.ones(6), "int64"),
            (torch.ones(12), torch.zeros(2, 0, dtype=torch.int64), torch.ones(6), "shape"),
        ],
    )
    def test_ops(self, kernel, buffer, totals, packed, message):
        compiled("cpu")
        with pytest.raises(RuntimeError, match=message):
            getattr(library, kernel)(*arguments(kernel, buffer, totals, packed))

    @needs_compiler
    def test_a_freed_storage(self, kernel):
        compiled("cpu")
        buffer = torch.ones(12)
        buffer.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match=r"freed|not allocated"):
            public(kernel)(*arguments(kernel, buffer, TWO_RUNS, torch.ones(6)))
