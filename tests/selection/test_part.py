import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_ext.selection import Part, union
from deepspeed_ext.selection.indices import Indices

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


@seeded
@given(row_sets, st.integers(1, 9), st.integers(0, 300), st.integers(0, 100))
def test_runs_and_counts_cover_the_part_inside_a_shard(rows, width, start, size):
    covered = [np.arange(offset, offset + n) for offset, n in part(rows, width).runs(start, start + size)]
    expected = [offset for offset in range(size) if (start + offset) // width in rows]
    assert np.concatenate([[], *covered]).tolist() == expected
    before = sum(place // width in rows for place in range(start))
    assert part(rows, width).count_before([start, start + size]) == [before, before + len(expected)]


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
