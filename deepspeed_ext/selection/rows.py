"""Sets of row indices. Outside this folder they appear only inside a ``Part``."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Rows:
    """An immutable set of indices along dimension 0."""

    edges: tuple[int, ...] = ()
    """The alternating starts and stops of half-open intervals. They strictly ascend, so equal sets compare equal."""

    @classmethod
    def span(cls, start: int, stop: int) -> Rows:
        return cls((start, stop) if start < stop else ())

    @classmethod
    def of(cls, intervals: Iterable[tuple[int, int]]) -> Rows:
        """Returns the union of half-open intervals, given in any order."""
        edges: list[int] = []
        for start, stop in sorted(intervals):
            if start >= stop:
                continue
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], stop)
            else:
                edges += (start, stop)
        return cls(tuple(edges))

    @classmethod
    def at(cls, indices: NDArray[np.int64]) -> Rows:
        """Returns the rows at these indices. There must be at least one; they may be in any order and may repeat."""
        ordered = np.sort(indices)
        gaps = np.diff(ordered) > 1
        starts, lasts = ordered[np.append(True, gaps)], ordered[np.append(gaps, True)]
        return cls(tuple(np.stack([starts, lasts + 1], axis=1).ravel().tolist()))

    def intervals(self) -> list[tuple[int, int]]:
        return list(zip(self.edges[::2], self.edges[1::2], strict=True))

    def __len__(self) -> int:
        return sum(self.edges[1::2]) - sum(self.edges[::2])

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __or__(self, other: Rows) -> Rows:
        if not other or self == other:
            return self
        return self._combine(other, np.logical_or) if self else other

    def __and__(self, other: Rows) -> Rows:
        if self == other:
            return self
        return self._combine(other, np.logical_and) if self and other else NO_ROWS

    def __sub__(self, other: Rows) -> Rows:
        if self == other:
            return NO_ROWS
        return self._combine(other, np.greater) if self and other else self

    def __str__(self) -> str:
        """Formats the rows in the syntax of a pattern, shortened if there are many intervals."""
        first = Rows(self.edges[:14])
        shown = [str(start) if stop == start + 1 else f"{start}:{stop}" for start, stop in first.intervals()]
        return "[" + ",".join([*shown[:6], "..."] if len(shown) > 6 else shown) + "]"

    def _combine(self, other: Rows, keep: Callable[[NDArray, NDArray], NDArray]) -> Rows:
        both = [np.array(rows.edges, dtype=np.int64) for rows in (self, other)]
        # A stable sort merges the two in linear time, where np.union1d would hash. A repeated point changes nothing.
        points = np.sort(np.concatenate(both), kind="stable")
        # A point lies inside a set if an odd number of its edges are at or below the point.
        inside = keep(*(np.searchsorted(edges, points, side="right") % 2 == 1 for edges in both))
        return Rows(tuple(points[np.diff(inside, prepend=False)].tolist()))


NO_ROWS = Rows()
