"""Generated inputs for the kernels, and what they must give, worked out with a boolean mask."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

from deepspeed_ext.ops import Period, RunTable, StridedTable, reference, toolchain

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
KERNELS = ["mask", "gather", "scatter", "round"]
KEY = 2**55 + 12345

needs_compiler = pytest.mark.skipif(toolchain.find_cxx() is None, reason="needs a C++ compiler")
needs_nvcc = pytest.mark.skipif(toolchain.find_nvcc() is None, reason="needs nvcc")


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def random_bits(size, dtype, seed=0):
    """Uniform over bit patterns, which makes NaN, subnormals and overflow common."""
    raw = np.random.default_rng(seed).integers(0, 256, size=(size + 1) * dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(raw).view(dtype)[:size]


def bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def assert_same_bits(actual, expected, *, any_nan=False):
    actual = actual.cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wrong = bits(actual) != bits(expected)
    if any_nan is not False:
        wrong &= ~(actual.isnan() & expected.isnan() & any_nan)
    assert not wrong.any(), f"{wrong.sum()} elements differ, first at {wrong.nonzero()[:5].flatten().tolist()}"


def table_of(selected):
    edges = np.flatnonzero(np.diff(np.concatenate([[0], selected, [0]]))).reshape(-1, 2)
    return RunTable(np.stack([edges[:, 0], edges[:, 1] - edges[:, 0]], axis=1))


@dataclass
class Case:
    kernel: str
    selected: np.ndarray  # one bool for each element of the buffer
    buffer_dtype: torch.dtype = torch.float32
    packed_dtype: torch.dtype = torch.float32
    buffer_offset: int = 0  # from an aligned address, in elements
    packed_offset: int = 0
    table: RunTable | StridedTable | None = None

    def __post_init__(self):
        if self.kernel == "round":
            self.buffer_dtype = torch.bfloat16 if self.buffer_dtype == torch.float32 else self.buffer_dtype
            self.packed_dtype = torch.float32
        self.table = self.table or table_of(self.selected)
        self.buffer = random_bits(len(self.selected), self.buffer_dtype, seed=1)
        self.packed = random_bits(self.table.numel, self.packed_dtype, seed=2)

    def check(self, buffer, packed):
        """Every bit is as expected; only a NaN that went through a conversion may have any payload."""
        selected = torch.from_numpy(self.selected)
        converts = self.buffer_dtype != self.packed_dtype
        expected_buffer, expected_packed = self.buffer.clone(), self.packed
        if self.kernel == "mask":
            bits(expected_buffer)[~selected] = 0
        elif self.kernel == "gather":
            expected_packed = bits(self.buffer)[selected].view(self.buffer_dtype).to(self.packed_dtype)
        elif self.kernel == "round":
            noise = reference.uniform_noise(KEY, selected.nonzero().flatten())
            bits(expected_buffer)[selected] = bits(
                reference.round_stochastically(self.packed, self.buffer_dtype, noise)
            )
        else:
            bits(expected_buffer)[selected] = bits(self.packed.to(self.buffer_dtype))
        assert_same_bits(buffer, expected_buffer, any_nan=selected & (converts and self.kernel in ("scatter", "round")))
        assert_same_bits(packed, expected_packed, any_nan=converts and self.kernel == "gather")


@st.composite
def row_shards(draw):
    """One rank's flat buffer: a few tensors with some rows selected, each padded and cut as ZeRO-3 does."""
    world_size = draw(st.integers(1, 8))
    rank = draw(st.integers(0, world_size - 1))
    shards = []
    for _ in range(draw(st.integers(1, 4))):
        rows = np.array(draw(st.lists(st.booleans(), min_size=4, max_size=60)))
        flat = rows.repeat(draw(st.sampled_from([1, 2, 3, 7, 8, 15, 16, 33, 64, 100, 576])))
        shards.append(np.pad(flat, (0, -len(flat) % world_size)).reshape(world_size, -1)[rank])
    return np.concatenate(shards)


@st.composite
def stripes(draw):
    """Gaps and runs of unrelated lengths, from nothing at all to several blocks."""
    lengths = draw(st.lists(st.integers(0, 40) | st.integers(0, 5000), max_size=24))
    return (np.arange(len(lengths)) % 2 == 1).repeat(lengths)


def cases(kernel, dtypes=DTYPES):
    dtype, offset = st.sampled_from(dtypes), st.integers(0, 33)
    return st.builds(Case, st.just(kernel), row_shards() | stripes(), dtype, dtype, offset, offset)


def strided_case(kernel, chosen, width, start, stop, *layout):
    """The elements ``start`` to ``stop`` of a tensor in which the ``chosen`` units of each period are selected."""
    everything = np.resize(np.repeat(chosen, width), stop)
    period, selected = Period(np.flatnonzero(chosen), len(chosen), width), everything[start:]
    table = StridedTable(period, start, int(everything[:start].sum()), int(selected.sum()))
    return Case(kernel, selected, *layout, table=table)


@st.composite
def strided_cases(draw, kernel):
    """Shards that begin and end anywhere: inside a unit, inside one period, or many periods apart."""
    flags = draw(st.lists(st.booleans(), min_size=1, max_size=70).filter(any))
    chosen = np.resize(flags, draw(st.sampled_from([1, 1, 9])) * len(flags)).repeat(draw(st.sampled_from([1, 1, 4])))
    width = draw(st.sampled_from([1, 1, 1, 2, 7, 40]))
    start = draw(st.integers(0, 3 * len(chosen) * width))
    reach = int(np.roll(np.repeat(chosen, width), -start).argmax()) + 1  # to the first selected element
    stop = start + reach + draw(st.integers(0, 50) | st.integers(0, 5000))
    dtype, offset = st.sampled_from(DTYPES), st.integers(0, 33)
    return strided_case(kernel, chosen, width, start, stop, *draw(st.tuples(dtype, dtype, offset, offset)))


# The entries, units, width and first position of a table for a buffer of 20 elements and a packed tensor of 6.
BAD_PERIODS = {
    "beyond the buffer": ([0, 1], 10, 1, 0),
    "a unit outside the period": ([0, 9, 2], 4, 1, 0),
    "a negative unit": ([0, -9, 2], 4, 1, 0),
    "units out of order": ([0, 2, 1, 3], 4, 1, 0),
    "no units": ([], 4, 1, 0),
    "no width": ([0, 1], 4, 0, 0),
    "a negative position": ([0, 1], 4, 1, -1),
    "a position beyond the period": ([0, 1], 4, 1, 2),
    "a product that overflows": ([0, 1], 2**31 - 1, 2**62, 0),
}


def rounding_cases(dtype):
    """Every 16-bit value; for float32, those and their neighbours around each point where rounding turns."""
    if dtype != torch.float32:
        return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    # A tie of either 16-bit type, subnormal or not, has its low 12 bits clear.
    grid = torch.arange(-(2**31), 2**31, 2**12)
    return torch.cat([grid, grid + 1, grid + 2**12 - 1]).to(torch.int32).view(dtype)


# Totals for a buffer of 20 elements and a packed tensor of 6.
BAD_TOTALS = {
    "beyond the buffer": [[0, 3, 6], [0, 2, 15]],
    "negative offset": [[0, 3, 6], [0, -2, 4]],
    "negative length": [[0, -3, 6], [0, 2, 4]],
    "overlapping runs": [[0, 3, 6], [0, 4, 2]],
    "a huge run in the middle": [[0, 2**40, 6], [0, 2, 4]],
    "a huge gap in the middle": [[0, 3, 6], [0, 2**40, 4]],
    "runs not from zero": [[1, 3, 6], [0, 2, 4]],
    "gaps not from zero": [[0, 3, 6], [-5, 2, 4]],
    "a sum that overflows": [[0, 3, 6], [0, 2, 2**63 - 1]],
    "a difference that overflows": [[0, 2**63 - 1, -(2**63), 6], [0, 1, 2, 3]],
}
