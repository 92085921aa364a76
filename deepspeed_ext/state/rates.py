"""The share of its param group's learning rate at which each cohort trains."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ..selection import Factors, Part
from .cohort import Cohort, PartsByShard
from .shard import Shard


@dataclass(frozen=True)
class Rates:
    """The block's ``lr_scale`` and ``thaw_warmup_steps``. The store keeps elements with different factors apart."""

    factors: Factors
    warmup_steps: int

    @property
    def keys(self) -> list[str]:
        """The keys of the block that are in use."""
        return ["lr_scale"] * self.factors.is_used + ["thaw_warmup_steps"] * bool(self.warmup_steps)

    def split(self, given: PartsByShard) -> list[dict[Shard, Part]]:
        """Divides the parts by their factors."""
        parts: dict[float, dict[Shard, Part]] = defaultdict(dict)
        for shard, part in given.items():
            for factor, own in self.factors.split(shard.info, part).items():
                parts[factor][shard] = own
        return list(parts.values())

    def scale(self, cohort: Cohort) -> float:
        piece = next(iter(cohort.pieces.values()))
        return self.factors.of(piece.shard.info, piece.part)

    def warms_up(self, late: bool) -> bool:
        return late and self.warmup_steps > 1

    def share(self, cohort: Cohort) -> float:
        """The cohort's share of its group's rate in the step that has just been counted."""
        return self.scale(cohort) * (cohort.steps / self.warmup_steps if cohort.warming_up else 1.0)
