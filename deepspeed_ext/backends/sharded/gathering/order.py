"""The order in which units are expected to run, and how far it has got. See Note [Gathering]."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate

from torch import nn

from .units import Unit


class Order:
    """Answers when a parameter is next needed, in time that does not grow with the model."""

    def __init__(self, size: Callable[[nn.Parameter], int], units: Sequence[Unit], later: Sequence[Unit] = ()) -> None:
        """``later`` is the backward that will follow a forward. It counts for reuse, and is not prefetched."""
        self.units = [*units, *later]
        self.params = [unit.params() for unit in self.units]
        self.stop = len(units)
        self.position = -1
        self._first_missing = 0
        self._elements_before = [0, *accumulate(sum(map(size, params)) for params in self.params)]
        self._positions: dict[object, list[int]] = defaultdict(list)
        for position, unit in enumerate(self.units):
            for key in (unit, *self.params[position]):
                self._positions[key].append(position)

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._positions

    def step_to(self, unit: Unit) -> bool:
        """Returns whether the unit is the next one, or the one that runs already."""
        if self.position + 1 < self.stop and self.units[self.position + 1] is unit:
            self.position += 1
        return self.position >= 0 and self.units[self.position] is unit

    def jump_to(self, unit: Unit) -> bool:
        """Go to the unit's next place, or else back to its first. Returns whether it has one."""
        places = [position for position in self._positions.get(unit, ()) if position < self.stop]
        if places:
            self.position = next((place for place in places if place > self.position), places[0])
            self._first_missing = 0
        return bool(places)

    def next_use(self, param: nn.Parameter) -> int | None:
        positions = self._positions.get(param, [])
        coming = bisect_right(positions, self.position)
        return positions[coming] if coming < len(positions) else None

    def elements_until(self, position: int) -> int:
        return self._elements_before[position] - self._elements_before[self.position + 1]

    def first_missing(self, is_missing: Callable[[nn.Parameter], bool]) -> int:
        """The first coming position that needs an all-gather. The search goes on from where it last stopped."""
        position = max(self._first_missing, self.position + 1)
        while position < len(self.units) and not any(map(is_missing, self.params[position])):
            position += 1
        self._first_missing = position
        return position
