"""The schedules that choose among blocks at fixed intervals."""

from __future__ import annotations

import math
import random
from abc import abstractmethod
from collections.abc import Iterable
from functools import reduce

from ..errors import ConfigError, name_some, warn
from ..selection import Selected, refuse_crossing, union, unite
from .blocks import Subject, resolve_always, resolve_blocks
from .config import BAdamConfig, ImportanceConfig, LisaConfig
from .schedule import Phase, Schedule


class Rotation(Schedule):
    """Holds the blocks and the selection that always trains. A subclass chooses the blocks for each interval."""

    def __init__(self, config: BAdamConfig | LisaConfig | ImportanceConfig, subject: Subject) -> None:
        self._every, self._seed, self._catalog = config.every, config.seed, subject.catalog
        self._is_auto = config.blocks == "auto"
        blocks = resolve_blocks(config, subject)
        blocks = self._auto_blocks(blocks) if self._is_auto else blocks
        self._blocks = [Phase(label, selected, (index,)) for index, (label, selected) in enumerate(blocks)]
        selections = [block.selected for block in self._blocks]
        # Blocks that never train together may have the rows and the columns of one tensor.
        self.always = resolve_always(config, subject, union(selections, widen=isinstance(config, BAdamConfig)))
        for selected in selections:
            for tensor, part in selected.items():
                refuse_crossing(tensor, part, self.always.get(tensor))

    @abstractmethod
    def _draw(self, interval: int) -> Iterable[int]: ...

    def at(self, step: int) -> Phase:
        indices = tuple(sorted(self._draw(step // self._every)))
        blocks = [self._blocks[index] for index in indices]
        selected = reduce(unite, (block.selected for block in blocks), self.always)
        return Phase(name_some(block.label for block in blocks), self._catalog.ordered(selected), indices)

    def parts(self) -> list[Phase]:
        return [*self._blocks, Phase("always", self.always)] if self.always else self._blocks

    def starts(self, steps: int) -> Iterable[int]:
        return range(0, steps, self._every)

    def typical_steps(self) -> int:
        return self._every * len(self._blocks)

    def _auto_blocks(self, layers: list[tuple[str, Selected]]) -> list[tuple[str, Selected]]:
        return layers

    def _warn_that_nothing_rotates(self, reason: str) -> None:
        if self._is_auto:
            warn(f"the schedule will never switch: {reason}. Its 'auto' blocks cover only what requires a gradient")

    def _uniforms(self, draw: int) -> list[float]:
        """Draws one number for each block. Only ``random()`` is guaranteed to be the same in every Python version."""
        generator = random.Random(f"{self._seed}:{draw}")
        return [generator.random() for _ in self._blocks]


class BAdam(Rotation):
    """Trains one block in each interval, and visits every block once in each pass."""

    def __init__(self, config: BAdamConfig, subject: Subject) -> None:
        super().__init__(config, subject)
        self._order = config.order
        if len(self._blocks) == 1:
            self._warn_that_nothing_rotates(f"{self._blocks[0].label} is the only block")

    def _draw(self, interval: int) -> Iterable[int]:
        finished_passes, position = divmod(interval, len(self._blocks))
        order = list(range(len(self._blocks)))
        if self._order == "random":
            order.sort(key=self._uniforms(finished_passes).__getitem__)
        return [order[-1 - position if self._order == "descending" else position]]


class Lisa(Rotation):
    """Holds the blocks' sampling weights, and draws blocks without replacement for each interval."""

    def __init__(self, config: LisaConfig, subject: Subject) -> None:
        super().__init__(config, subject)
        self._count = config.layers
        self._weights = [1.0] * len(self._blocks) if config.weights is None else config.weights
        if len(self._weights) != len(self._blocks):
            raise ConfigError(
                f"schedule.weights has {len(self._weights)} entries for {len(self._blocks)} blocks: "
                f"{name_some(block.label for block in self._blocks)}"
            )
        self._candidates = [index for index, weight in enumerate(self._weights) if weight > 0]
        if self._count > len(self._candidates):
            raise ConfigError(f"schedule.layers is {self._count}, and only {len(self._candidates)} blocks can be drawn")
        if self._count == len(self._blocks):
            self._warn_that_nothing_rotates(f"it draws {self._count} of {self._count} blocks")

    def _draw(self, interval: int) -> Iterable[int]:
        # Taking the smallest exponential variates, with the weights as rates, is a weighted draw without replacement.
        uniforms = self._uniforms(interval)
        return sorted(self._candidates, key=lambda i: -math.log1p(-uniforms[i]) / self._weights[i])[: self._count]

    def reach(self) -> Selected:
        return union([self.always, *(self._blocks[index].selected for index in self._candidates)])
