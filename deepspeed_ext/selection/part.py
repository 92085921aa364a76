"""A part of a tensor: the elements that train, that have state, or that one array of a checkpoint holds.

Today a part is a set of rows. The rest of the package combines parts, counts their elements and asks for their runs,
and so need not change for another kind. The methods with "row" in their names are the exception: their callers are the
features that are about rows, and each would have to handle another kind of part or pass it by.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from .rows import NO_ROWS, Rows

K = TypeVar("K")


@dataclass(frozen=True, slots=True)
class Part:
    """An immutable set of the elements of a tensor. In ``|``, ``&`` and ``-``, None stands for no elements."""

    shape: tuple[int, ...]
    """The shape of the whole tensor. A scalar counts as one row."""
    indices: Rows

    @staticmethod
    def whole(shape: Sequence[int]) -> Part:
        return _whole(tuple(shape))

    @property
    def is_whole(self) -> bool:
        return self.indices == _whole(self.shape).indices

    @property
    def numel(self) -> int:
        return len(self.indices) * self._row_size

    def __bool__(self) -> bool:
        return bool(self.indices)

    def __or__(self, other: Part | None) -> Part:
        return self if other is None else self._with(self.indices | other.indices)

    def __and__(self, other: Part | None) -> Part:
        return self._with(NO_ROWS if other is None else self.indices & other.indices)

    def __sub__(self, other: Part | None) -> Part:
        return self if other is None else self._with(self.indices - other.indices)

    def __str__(self) -> str:
        """The part in the syntax of a pattern. A long one is shortened."""
        return str(self.indices)

    def exact_text(self) -> str:
        """As ``str``, with a digest if that is needed to tell this part from every other."""
        return f"{text}#{self.digest()}" if "..." in (text := str(self)) else text

    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(str(self.indices.edges).encode())

    def cut(self, limit: int) -> list[Part]:
        """Divides the part into equal ones of at most ``limit`` elements, if it can be cut that finely."""
        if not 0 < (most := limit // self._row_size) < len(self.indices):
            return [self]
        return [self._with(Rows.at(own)) for own in np.array_split(self.row_indices(), -(-len(self.indices) // most))]

    # In the flattened tensor

    def runs(self, start: int = 0, stop: int | None = None) -> NDArray[np.int64]:
        """Returns the part's elements in the flat range [start, stop) as (offset from ``start``, length) pairs."""
        edges = np.array(self.indices.edges, dtype=np.int64) * self._row_size
        runs = (np.minimum(np.maximum(edges, start), math.prod(self.shape) if stop is None else stop) - start).reshape(
            -1, 2
        )
        runs[:, 1] -= runs[:, 0]
        return runs[runs[:, 1] > 0]

    def count_before(self, positions: Sequence[int]) -> list[int]:
        """Counts, for each flat position, the part's elements that come before it."""
        if len(edges := self.indices.edges) <= 2:
            low, high = (edge * self._row_size for edge in edges or (0, 0))
            return [min(max(position, low), high) - low for position in positions]
        starts, stops = np.array(edges, dtype=np.int64).reshape(-1, 2).T * self._row_size
        lengths = stops - starts
        run = np.maximum(np.searchsorted(starts, positions, side="right") - 1, 0)
        return ((np.cumsum(lengths) - lengths)[run] + np.clip(positions - starts[run], 0, lengths[run])).tolist()

    # Through a resize

    def with_shape(self, shape: Sequence[int]) -> Part:
        """The same indices in a tensor of this shape, even if they lie outside it."""
        return self if tuple(shape) == self.shape else Part(tuple(shape), self.indices)

    def within(self, shape: Sequence[int]) -> Part:
        """The elements that a tensor still has after it is resized to ``shape``."""
        return Part.whole(shape) & self

    def resized(self, shape: Sequence[int]) -> Part:
        """As ``within``, except that a whole tensor stays whole at its new size."""
        return Part.whole(shape) if self.is_whole else self.within(shape)

    # As plain data

    def edges(self) -> list[int]:
        """The form in which a checkpoint holds a part."""
        return list(self.indices.edges)

    @staticmethod
    def of_edges(edges: Iterable[int], shape: Sequence[int] = ()) -> Part:
        return Part(tuple(shape), Rows(tuple(edges)))

    def to_record(self) -> dict[str, Any]:
        """The form in which a model holds a part. It includes the size, so that a later resize can be noticed."""
        return {"rows": self.row_intervals(), "length": len(_whole(self.shape).indices)}

    @staticmethod
    def of_record(record: Mapping[str, Any], shape: Sequence[int]) -> Part:
        return Part.of_rows((record["length"], *shape[1:]), record["rows"])

    # For features that are about rows: added tokens, the backward of some rows, and what users are shown

    @staticmethod
    def of_rows(shape: Sequence[int], intervals: Iterable[tuple[int, int]]) -> Part:
        return Part(tuple(shape), Rows.of(intervals))

    @property
    def first_row(self) -> int:
        return self.indices.edges[0]

    def row_intervals(self) -> list[tuple[int, int]]:
        return self.indices.intervals()

    def row_indices(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(*interval) for interval in self.row_intervals()])

    @property
    def _row_size(self) -> int:
        return math.prod(self.shape[1:])

    def _with(self, indices: Rows) -> Part:
        return self if indices is self.indices else Part(self.shape, indices)


@functools.lru_cache(maxsize=1 << 12)
def _whole(shape: tuple[int, ...]) -> Part:
    return Part(shape, Rows.span(0, shape[0] if shape else 1))


# Parts of several tensors. Such a dict holds no empty part.


def subtract(left: Mapping[K, Part], right: Mapping[K, Part]) -> dict[K, Part]:
    return {key: rest for key, part in left.items() if (rest := part - right.get(key))}


def intersect(left: Mapping[K, Part], right: Mapping[K, Part]) -> dict[K, Part]:
    return {key: both for key, part in left.items() if key in right and (both := part & right[key])}


def unite(left: Mapping[K, Part], right: Mapping[K, Part]) -> dict[K, Part]:
    return {**left, **{key: part | left.get(key) for key, part in right.items()}}


def union(selections: Iterable[Mapping[K, Part]]) -> dict[K, Part]:
    """As ``unite`` for many selections, in time that follows their total size."""
    found: dict[K, list[Part]] = {}
    for selected in selections:
        for key, part in selected.items():
            found.setdefault(key, []).append(part)
    return {
        key: Part.of_rows(first.shape, (span for part in (first, *others) for span in part.row_intervals()))
        if others
        else first
        for key, (first, *others) in found.items()
    }
