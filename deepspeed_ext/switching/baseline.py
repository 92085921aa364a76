"""A schedule's baseline is what was trainable before it applied, and so what its ``auto`` covers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..selection import Catalog, RowsByName, TensorInfo


def carried_over(
    selected: RowsByName, before: Mapping[str, TensorInfo], renamed: Mapping[str, str], catalog: Catalog
) -> RowsByName:
    """Follow changes to the model. What was selected as a whole stays so at its new size."""
    carried = {}
    for name in selected.keys() & renamed.keys():
        rows, now = selected[name], catalog.tensors[renamed[name]]
        if kept := now.all_rows if rows == before[name].all_rows else rows & now.all_rows:
            carried[now.name] = kept
    return catalog.ordered(carried)


@dataclass
class LoadedBaseline:
    """That of the schedule in a checkpoint, for a ``set_schedule`` that comes after the load.

    The flags cannot tell it then, since they hold only the last blocks.
    """

    rows: RowsByName = field(default_factory=dict)
    flagged: RowsByName = field(default_factory=dict)
    """The flags as the load left them. Other flags are a new selection, which takes the baseline's place."""

    def follow(self, before: Mapping[str, TensorInfo], renamed: Mapping[str, str], catalog: Catalog) -> None:
        self.rows = carried_over(self.rows, before, renamed, catalog)
        self.flagged = carried_over(self.flagged, before, renamed, catalog)

    def add(self, new: RowsByName) -> None:
        if self.rows:
            self.rows, self.flagged = self.rows | new, self.flagged | new
