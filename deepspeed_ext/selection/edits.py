"""Adds parts to a selection and removes parts from it, pattern by pattern."""

from __future__ import annotations

import numpy as np

from ..errors import SelectionError
from .catalog import Selected, TensorInfo
from .indices import Indices
from .part import Part, refuse_crossing

MAX_RUNS = 1_000_000  # a checkpoint's manifest has room for this many


def check_runs(count: int) -> None:
    if count > MAX_RUNS:
        raise SelectionError(f"the selection picks more than {MAX_RUNS:,} runs of adjacent rows or columns")


class Edits:
    """Collects each tensor's additions and removals, and applies them together at the end.

    Applying them one at a time would take quadratic time for a selection with a pattern for each row.
    """

    def __init__(self) -> None:
        self._by_tensor: dict[TensorInfo, list[tuple[Part, bool]]] = {}
        self._runs = 0

    def record(self, tensor: TensorInfo, part: Part, adds: bool = True) -> None:
        self._runs += len(part.indices.edges) // 2
        check_runs(self._runs)
        if part.is_whole:
            self._by_tensor.pop(tensor, None)  # nothing earlier matters
        edits = self._by_tensor.setdefault(tensor, [])
        if edits:
            refuse_crossing(tensor, edits[-1][0], part)
        edits.append((part, adds))

    def result(self) -> Selected:
        return {tensor: part for tensor, edits in self._by_tensor.items() if (part := _apply(edits))}


def _apply(edits: list[tuple[Part, bool]]) -> Part | None:
    """Only the first edit can be of the whole tensor, and the others go along one dimension."""
    last, adds = edits[-1]
    if len(edits) == 1:
        return last if adds else None
    edges = [(0, last.length) if part.is_whole else part.indices.edges for part, _ in edits]
    points = np.unique(np.concatenate(edges))
    inside = np.zeros(len(points), dtype=bool)  # from each point to the next
    for own, (_, adds) in zip(edges, edits, strict=True):
        places = np.searchsorted(points, own).tolist()
        for start, stop in zip(places[::2], places[1::2], strict=True):
            inside[start:stop] = adds
    return Part.along(last.shape, last.dim, Indices(tuple(points[np.diff(inside, prepend=False)].tolist())))
