import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deepspeed_ext.errors import DeepSpeedExtError
from deepspeed_ext.ops import RunTable, RunTableError
from tests.ops.cases import seeded

CPU = torch.device("cpu")


def elements(runs):
    return [index for offset, length in runs for index in range(offset, offset + length)]


@seeded(200)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3)), max_size=8))
def test_a_table_is_the_shortest_list_of_the_same_elements(gaps_and_lengths):
    runs, end = [], 0
    for gap, length in gaps_and_lengths:
        runs.append((end + gap, length))
        end += gap + length
    table, covered = RunTable(runs), elements(runs)

    assert elements(table.runs) == covered
    assert table.runs.shape == (len(table), 2)
    assert len(table) == sum(index - 1 not in covered for index in covered)
    assert (table.numel, table.end) == (len(covered), max(covered, default=-1) + 1)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([(-1, 2)], "negative"),
        ([(1, -2)], "negative"),
        ([(-1, 0)], "negative"),
        ([(0, 1), (5, -1)], r"\[5, -1\]"),
        ([(2**62, 2**62)], "beyond"),
        (np.array([(2**63, 1)], dtype=np.uint64), "beyond"),
        ([(4, 2), (0, 2)], r"\[0, 2\] follows \[4, 2\]"),
        ([(0, 3), (2, 2)], "disjoint"),
    ],
)
def test_bad_runs_raise(runs, message):
    with pytest.raises(RunTableError, match=message) as caught:
        RunTable(runs)
    assert isinstance(caught.value, DeepSpeedExtError)


@pytest.mark.parametrize("runs", [[[1, 2]], [[1, 2], [5, 1]]])
def test_a_table_is_immutable(runs):
    given_runs = np.array(runs)
    table = RunTable(given_runs)
    given_runs[0] = 9

    assert table.runs.tolist() == runs
    with pytest.raises(ValueError, match="read-only"):
        table.runs[0] = 9


def test_totals_are_cached_for_each_device():
    table = RunTable([(2, 3), (2**40, 1)])

    assert table.totals(CPU).tolist() == [[0, 3, 4], [0, 2, 2**40 - 3]]
    assert table.totals(CPU) is table.totals(CPU)
    assert table.totals(torch.device("meta")).is_meta
