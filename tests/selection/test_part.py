import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_ext import SelectionError
from deepspeed_ext.selection import Part, union
from deepspeed_ext.selection.indices import Indices
from deepspeed_ext.state.tables import table_of

ROWS = 31
row_sets = st.frozensets(st.integers(0, ROWS - 1))
seeded = settings(derandomize=True, deadline=None)


def part(rows, width=3, height=ROWS):
    return Part.of_intervals((height, width), ((row, row + 1) for row in rows))


@seeded
@given(row_sets, row_sets)
def test_parts_behave_as_sets(left, right):
    assert part(left) | part(right) == part(left | right) == union([{0: part(left)}, {0: part(right)}])[0]
    assert part(left) & part(right) == part(left & right)
    assert part(left) - part(right) == part(left - right)
    assert (part(left) | None, part(left) & None, part(left) - None) == (part(left), part(()), part(left))
    assert {row for span in part(left).intervals() for row in range(*span)} == left
    assert part(left).numel == 3 * len(left)


@st.composite
def masks_along_one_dimension(draw):
    shape = draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    dim = draw(st.integers(0, len(shape) - 1))
    flags = st.lists(st.booleans(), min_size=shape[dim], max_size=shape[dim]).map(np.array)
    return shape, dim, draw(flags), draw(flags)


def elements_of(part, start=0, stop=None):
    table = table_of(part, start, stop)
    return table.offsets(torch.device("cpu")).tolist()


@settings(derandomize=True, deadline=None, max_examples=300)
@given(masks_along_one_dimension(), st.integers(0, 100), st.integers(0, 100))
def test_parts_along_any_dimension_equal_boolean_masks(drawn, start, size):
    shape, dim, left, right = drawn

    def both(flags):
        mask = np.moveaxis(np.broadcast_to(flags, (*np.delete(shape, dim), len(flags))), -1, dim)
        return Part.at(shape, np.flatnonzero(flags), dim), mask.ravel()

    (one, mask), (other, _) = both(left), both(right)
    assert (one | other, one & other, one - other) == tuple(
        both(f)[0] for f in (left | right, left & right, left > right)
    )
    assert one.is_whole == mask.all() and one.numel == mask.sum()
    assert one.count_before([start, start + size]) == [mask[:start].sum(), mask[: start + size].sum()]
    assert elements_of(one, start, start + size) == np.flatnonzero(mask[start : start + size]).tolist()
    if inner := one & other:
        assert elements_of(inner.among(one)) == np.flatnonzero(both(left & right)[1][mask]).tolist()
        assert Part.of_plain(inner.to_plain()).with_shape(shape) == inner == Part.of_record(inner.to_record(), shape)


def test_rows_and_columns_have_nothing_in_common_and_no_union():
    rows, columns = part({1, 2}), Part.of_intervals((ROWS, 3), [(1, 2)], dim=1)
    assert (rows - columns, columns - rows, bool(rows & columns)) == (rows, columns, False)
    assert union([{0: rows}, {0: columns}], widen=True)[0].is_whole
    with pytest.raises(SelectionError, match=r"by \[1:3\] and by \[:, 1\] at once"):
        rows | columns


@seeded
@given(row_sets | st.just(frozenset(range(ROWS))), st.integers(1, 40))
def test_only_a_whole_tensor_grows_with_a_resize(rows, height):
    remaining = part({row for row in rows if row < height}, height=height)
    assert part(rows).within((height, 3)) == remaining
    assert part(rows).resized((height, 3)) == (part(range(height), height=height) if len(rows) == ROWS else remaining)


@seeded
@given(st.lists(st.integers(0, 30), min_size=1))
def test_rows_at_indices_in_any_order(indices):
    assert Indices.at(np.array(indices)) == part(indices).indices
