"""Sets of indices. Outside this folder they appear only inside a ``Part``."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Indices:
    """An immutable set of indices along one dimension."""

    edges: tuple[int, ...] = ()
    """The alternating starts and stops of half-open intervals. They strictly ascend, so equal sets compare equal."""
    _count: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_count", sum(self.edges[1::2]) - sum(self.edges[::2]))  # each step asks for it

    @classmethod
    def span(cls, start: int, stop: int) -> Indices:
        return cls((start, stop) if start < stop else ())

    @classmethod
    def of(cls, intervals: Iterable[tuple[int, int]]) -> Indices:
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
    def at(cls, indices: NDArray[np.int64]) -> Indices:
        """Returns the set of these indices. There must be at least one; they may be in any order and may repeat."""
        ordered = np.sort(indices)
        gaps = np.diff(ordered) > 1
        starts, lasts = ordered[np.append(True, gaps)], ordered[np.append(gaps, True)]
        return cls(tuple(np.stack([starts, lasts + 1], axis=1).ravel().tolist()))

    def intervals(self) -> list[tuple[int, int]]:
        return list(zip(self.edges[::2], self.edges[1::2], strict=True))

    def listed(self) -> NDArray[np.int64]:
        starts, stops = np.array(self.edges, dtype=np.int64).reshape(-1, 2).T
        return np.arange(len(self)) + np.repeat(stops - np.cumsum(stops - starts), stops - starts)

    def count_below(self, points: NDArray[np.int64]) -> NDArray[np.int64]:
        """Counts, for each point, the indices that are less than it."""
        starts, stops = np.array(self.edges or (0, 0), dtype=np.int64).reshape(-1, 2).T
        lengths = stops - starts
        interval = np.maximum(np.searchsorted(starts, points, side="right") - 1, 0)
        return (np.cumsum(lengths) - lengths)[interval] + np.clip(points - starts[interval], 0, lengths[interval])

    def __len__(self) -> int:
        return self._count

    def __contains__(self, index: int) -> bool:
        return bisect_right(self.edges, index) % 2 == 1

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __or__(self, other: Indices) -> Indices:
        if not other or self == other:
            return self
        return self._combine(other, np.logical_or) if self else other

    def __and__(self, other: Indices) -> Indices:
        if self == other:
            return self
        return self._combine(other, np.logical_and) if self and other else NO_INDICES

    def __sub__(self, other: Indices) -> Indices:
        if self == other:
            return NO_INDICES
        return self._combine(other, np.greater) if self and other else self

    def __str__(self) -> str:
        """Formats the indices as in a pattern's brackets, shortened if there are many intervals."""
        first = Indices(self.edges[:14])
        shown = [str(start) if stop == start + 1 else f"{start}:{stop}" for start, stop in first.intervals()]
        return ",".join([*shown[:6], "..."] if len(shown) > 6 else shown)

    def _combine(self, other: Indices, keep: Callable[[NDArray, NDArray], NDArray]) -> Indices:
        both = [np.array(rows.edges, dtype=np.int64) for rows in (self, other)]
        # A stable sort merges the two in linear time, where np.union1d would hash. A repeated point changes nothing.
        points = np.sort(np.concatenate(both), kind="stable")
        # A point lies inside a set if an odd number of its edges are at or below the point.
        inside = keep(*(np.searchsorted(edges, points, side="right") % 2 == 1 for edges in both))
        return Indices(tuple(points[np.diff(inside, prepend=False)].tolist()))


NO_INDICES = Indices()
