"""The share of its param group's learning rate at which each cohort trains."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from ..selection import Catalog, Factors, Rows
from .cohort import Cohort, RowsByShard
from .shard import Shard


@dataclass(frozen=True)
class Rates:
    """The block's ``lr_scale`` and ``thaw_warmup_steps``. The store keeps rows of different factors apart."""

    factors: Factors = field(default_factory=lambda: Factors({}, Catalog(())))
    warmup_steps: int = 0

    def split(self, rows: RowsByShard) -> list[dict[Shard, Rows]]:
        """Parts whose rows all have one factor."""
        parts: dict[float, dict[Shard, Rows]] = defaultdict(dict)
        for shard, picked in rows.items():
            for factor, own in self.factors.split(shard.name, picked).items():
                parts[factor][shard] = own
        return list(parts.values())

    def scale(self, cohort: Cohort) -> float:
        piece = next(iter(cohort.pieces.values()))
        return self.factors.of_row(piece.shard.name, piece.rows.edges[0])

    def warms_up(self, late: bool) -> bool:
        return late and self.warmup_steps > 1

    def count_step(self, cohort: Cohort) -> None:
        cohort.steps += 1
        cohort.warming_up &= cohort.steps < self.warmup_steps

    def share(self, cohort: Cohort) -> float:
        """For the step that has just been counted."""
        return self.scale(cohort) * (cohort.steps / self.warmup_steps if cohort.warming_up else 1.0)
