import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_ext.selection import Rows

row_sets = st.frozensets(st.integers(0, 30))
seeded = settings(derandomize=True, deadline=None)


def rows(indices):
    return Rows.of((index, index + 1) for index in indices)


@seeded
@given(row_sets, row_sets)
def test_rows_behave_as_sets(left, right):
    assert rows(left) | rows(right) == rows(left | right)
    assert rows(left) & rows(right) == rows(left & right)
    assert rows(left) - rows(right) == rows(left - right)
    assert {index for start, stop in rows(left).intervals() for index in range(start, stop)} == left
    assert len(rows(left)) == len(left)


@seeded
@given(row_sets, st.integers(1, 9), st.integers(0, 300), st.integers(0, 100))
def test_runs_cover_the_rows_inside_a_shard(indices, row_size, start, size):
    covered = [np.arange(offset, offset + n) for offset, n in rows(indices).runs(row_size, start, start + size)]
    expected = [offset for offset in range(size) if (start + offset) // row_size in indices]
    assert np.concatenate([[], *covered]).tolist() == expected


@seeded
@given(st.lists(st.integers(0, 30), min_size=1))
def test_rows_at_indices_in_any_order(indices):
    assert Rows.at(np.array(indices)) == rows(indices)
