"""The ``importance`` schedule, which draws blocks by the size of their gradients. The idea is that of MISA."""

from __future__ import annotations

import copy
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from ..errors import ConfigError, name_some, warn
from ..selection import NO_ROWS, Catalog, Rows, RowsByName, subtract, union
from .config import ImportanceConfig
from .rotation import Rotation, Subject
from .schedule import Phase

# A running average remembers about the last ten steps in which its block trained.
_DECAY = 0.9
# This share of the mean average is added to each, so that a block with no gradient is still drawn now and then.
_FLOOR = 0.01


@dataclass
class ScheduleState:
    """What the schedule has learnt and drawn. Blocks go by what they hold, so another list of them can use it."""

    averages: dict[str, float] = field(default_factory=dict)
    """The running average of each block's root mean square gradient. A block that has not trained yet has none."""
    drawn: list[str] = field(default_factory=list)
    drawn_at: int | None = None
    """The first step of the interval for which those blocks were drawn."""

    def renamed(self, names: Mapping[str, str]) -> ScheduleState:
        def rename(key: str) -> str:
            return re.sub(r"[^ #]+", lambda part: names.get(part[0], part[0]), key)

        averages = {rename(key): average for key, average in self.averages.items()}
        return ScheduleState(averages, list(map(rename, self.drawn)), self.drawn_at)


def matrix_of(name: str, shape: Sequence[int]) -> str | None:
    """The label of the ``auto`` block that has this tensor of a layer, if any does."""
    if ".lora_" in name:  # its factors go together, since one has no gradient while the other is zero
        return name.partition(".lora_")[0] + ".lora_*"
    return name if len(shape) > 1 else None


class Importance(Rotation):
    """Fills a budget of elements with blocks: first those that have not trained yet, then the others by their odds.

    A draw depends on the steps before it, so ``at`` answers only for the present step and the next. Every rank sees the
    same norms, and so draws the same blocks.
    """

    def __init__(self, config: ImportanceConfig, subject: Subject, state: ScheduleState) -> None:
        super().__init__(config, subject)
        catalog = subject.catalog
        self._temperature, self._state = config.temperature, state
        self._latest: tuple[int, Phase] | None = None
        total, fixed = catalog.total_elements, catalog.elements(self.always)
        # A fraction that was computed as n / total must allow n elements, whichever way the product rounds.
        budget = round(config.fraction * total)
        self.room = budget - (budget / total > config.fraction) - fixed
        """The elements that drawn blocks may take."""
        # A fraction that is too small for every whole matrix is more likely a mistake than a wish for slivers.
        may_cut = self._is_auto and subject.can_train_rows
        if may_cut and any(catalog.elements(block.selected) <= self.room + fixed for block in self._blocks):
            pieces = [piece for block in self._blocks for piece in self._cut_to_fit(block)]
            self._blocks = [Phase(label, selected, (index,)) for index, (label, selected) in enumerate(pieces)]
        self._keys = [_key(block.selected, catalog) for block in self._blocks]
        sizes = {block.indices[0]: catalog.elements(subtract(block.selected, self.always)) for block in self._blocks}
        sizes = {index: size for index, size in sizes.items() if size}
        if not sizes:
            raise ConfigError("schedule.always holds every block, which leaves nothing to draw")
        self.candidates = [self._blocks[index] for index, size in sizes.items() if size <= self.room]
        """The blocks that can be drawn."""
        allows = f"schedule.fraction allows {self.room + fixed:,} of the model's {total:,} elements"
        allows += f", of which schedule.always takes {fixed:,}" if fixed else ""
        needed = f"{math.ceil((fixed + max(sizes.values())) / total * 1e6) / 1e6:g}"
        if not self.candidates:
            smallest = f"the smallest block has {min(sizes.values()):,}"
            advice = f"With a fraction of {needed}, each block would fit"
            if fixed and config.always is None:
                advice += f". By default schedule.always has what may be new: {catalog.describe(self.always)}"
            raise ConfigError(f"{allows}, and {smallest}. {advice}")
        if large := [self._blocks[index].label for index, size in sizes.items() if size > self.room]:
            warn(f"{allows}, so {name_some(large)} will never train. With a fraction of {needed}, each block would fit")

        if sum(sizes.values()) <= self.room:
            self._warn_that_nothing_rotates(f"{allows}, which is room for all {len(sizes)} blocks")

    def at(self, step: int) -> Phase:
        interval = step // self._every
        if self._latest is None or self._latest[0] != interval:
            self._latest = interval, super().at(step)
        return self._latest[1]

    def observe(self, step: int, norms: Mapping[str, float]) -> None:
        phase, state = self.at(step), self._state
        blocks = {self._keys[index]: self._blocks[index].selected for index in phase.indices}
        # Until now the draw could be made again from the averages, so only asking for it changed nothing.
        state.drawn, state.drawn_at = list(blocks), step - step % self._every
        for key, block in blocks.items():
            # A tensor has one norm. Where other rows of it train too, the block's rows are given their share of that.
            squares = (norms[name] ** 2 * len(rows) / len(phase.selected[name]) for name, rows in block.items())
            value = math.sqrt(math.fsum(squares) / self._catalog.elements(block))
            state.averages[key] = _DECAY * state.averages.get(key, value) + (1 - _DECAY) * value

    def preview(self, steps: int) -> Iterator[tuple[range, Phase]]:
        """An example, in which all blocks turn out to have the same gradient."""
        example = copy.copy(self)
        example._state, example._latest = ScheduleState(), None
        for span, phase in super(Importance, example).preview(steps):
            example._state.averages |= {self._keys[index]: 1.0 for index in phase.indices}
            yield span, phase

    def reach(self) -> RowsByName:
        return union([self.always, *(block.selected for block in self.candidates)])

    def typical_steps(self) -> int:
        return self._every * -(-sum(self._catalog.elements(block.selected) for block in self.candidates) // self.room)

    def _auto_blocks(self, layers: list[tuple[str, RowsByName]]) -> list[tuple[str, RowsByName]]:
        matrices: dict[str, RowsByName] = defaultdict(dict)
        for name, rows in (entry for _, layer in layers for entry in layer.items()):
            if matrix := matrix_of(name, self._catalog.tensors[name].shape):
                matrices[matrix][name] = rows
        if not matrices:
            raise ConfigError(
                "schedule.blocks is 'auto', and no matrix in a layer requires a gradient; list the blocks"
            )
        return list(matrices.items())

    def _cut_to_fit(self, block: Phase) -> list[tuple[str, RowsByName]]:
        """Cuts a matrix that is larger than the budget, such as a fused tensor of experts, into equal sets of rows."""
        (name, rows), *others = subtract(block.selected, self.always).items() or block.selected.items()
        tensor = self._catalog.tensors[name]
        most = self.room // tensor.row_size
        if others or not 0 < most < len(rows):
            return [(block.label, block.selected)]
        indices = np.concatenate([np.arange(start, stop) for start, stop in rows.intervals()])
        pieces = map(Rows.at, np.array_split(indices, -(-len(rows) // most)))
        return [(tensor.label(piece), {name: piece}) for piece in pieces]

    def _draw(self, interval: int) -> Iterable[int]:
        # A draw that a load has restored goes first, so it stands unless the budget or the model has changed.
        drawn = set(self._state.drawn if self._state.drawn_at == interval * self._every else ())
        uniforms, log_odds = self._uniforms(interval), self._log_odds()

        def place(block: Phase) -> tuple[bool, bool, float]:
            # Taking the smallest exponential variates, with the odds as rates, is a weighted draw without replacement.
            key, variate = self._keys[block.indices[0]], -math.log1p(-uniforms[block.indices[0]]) or math.ulp(0.0)
            return key not in drawn, key in log_odds, math.log(variate) - log_odds.get(key, 0.0)

        taken, room = dict(self.always), self.room
        for block in sorted(self.candidates, key=place):
            if (size := self._catalog.elements(subtract(block.selected, taken))) <= room:
                room -= size
                taken |= {name: rows | taken.get(name, NO_ROWS) for name, rows in block.selected.items()}
                yield block.indices[0]

    def _log_odds(self) -> dict[str, float]:
        """For the blocks that have trained. As a power of the average, the odds do not depend on the loss's scale."""
        known = self._state.averages
        averages = {key: known[key] for key in self._keys if key in known}
        floor = _FLOOR * math.fsum(averages.values()) / max(len(averages), 1) or 1.0
        return {key: math.log1p(average / floor) / self._temperature for key, average in averages.items()}


def _key(block: RowsByName, catalog: Catalog) -> str:
    """The tensors' names, each with a hash of its rows unless it is whole."""
    return " ".join(
        name
        if rows == catalog.tensors[name].all_rows
        else f"{name}#{xxhash.xxh3_64_hexdigest(str(rows.edges).encode())}"
        for name, rows in block.items()
    )
