"""Adds rows to a selection and removes rows from it, pattern by pattern."""

from __future__ import annotations

import numpy as np

from ..errors import SelectionError
from .catalog import Selected, TensorInfo
from .part import Part
from .rows import NO_ROWS, Rows

MAX_RUNS = 1_000_000  # a checkpoint's manifest has room for this many


def check_runs(count: int) -> None:
    if count > MAX_RUNS:
        raise SelectionError(f"the selection picks more than {MAX_RUNS:,} runs of adjacent rows")


class Edits:
    """Collects each tensor's additions and removals of rows, and applies them together at the end.

    Applying them one at a time would take quadratic time for a selection with a pattern for each row.
    """

    def __init__(self) -> None:
        self._by_tensor: dict[TensorInfo, list[tuple[Rows, bool]]] = {}
        self._runs = 0

    def record(self, tensor: TensorInfo, part: Part, adds: bool = True) -> None:
        self._runs += len(part.indices.edges) // 2
        check_runs(self._runs)
        if part.is_whole:
            self._by_tensor.pop(tensor, None)  # nothing earlier matters
        self._by_tensor.setdefault(tensor, []).append((part.indices, adds))

    def result(self) -> Selected:
        return {
            tensor: Part(tensor.shape, rows) for tensor, edits in self._by_tensor.items() if (rows := _apply(edits))
        }


def _apply(edits: list[tuple[Rows, bool]]) -> Rows:
    if len(edits) == 1:
        rows, adds = edits[0]
        return rows if adds else NO_ROWS
    points = np.unique([edge for rows, _ in edits for edge in rows.edges])
    inside = np.zeros(len(points), dtype=bool)  # from each point to the next
    for rows, adds in edits:
        places = np.searchsorted(points, rows.edges).tolist()
        for start, stop in zip(places[::2], places[1::2], strict=True):
            inside[start:stop] = adds
    return Rows(tuple(points[np.diff(inside, prepend=False)].tolist()))
