"""The schedules, and how they are bound to a model."""

from __future__ import annotations

import math
import random
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

from torch import nn

from ..errors import ConfigError, SelectionError, name_some
from ..selection import Catalog, RowsByName, Selection, intersect, resolve, subtract, unite
from .config import BAdamConfig, LisaConfig, StagesConfig
from .layers import find_layers

ScheduleSource = BAdamConfig | LisaConfig | StagesConfig | Callable[[int], Selection]


@dataclass(frozen=True)
class Phase:
    """The selection that trains during a range of steps, or one block of that selection."""

    label: str
    selected: RowsByName
    indices: tuple[int, ...] = ()
    """The indices of the blocks, or the index of the stage."""


class Schedule(ABC):
    """A pure function from the step count to a selection, so every rank and every resume gets the same answer."""

    @abstractmethod
    def at(self, step: int) -> Phase:
        """Returns what trains once ``step`` optimizer steps have been taken or skipped."""

    @abstractmethod
    def parts(self) -> list[Phase]:
        """Returns the blocks or stages that phases are made of, as far as they are known in advance."""

    def starts(self, steps: int) -> Iterable[int]:
        """Returns the steps below ``steps`` at which a phase may begin."""
        return range(steps)

    def typical_steps(self) -> int:
        """Returns a number of steps that is enough to show how the schedule behaves."""
        return 1

    def may_train(self) -> set[str]:
        """Names the tensors that the schedule may ever train."""
        return {name for part in self.parts() for name in part.selected}


def bind(source: ScheduleSource, model: nn.Module, catalog: Catalog, baseline: RowsByName) -> Schedule:
    """Checks the whole schedule against the model. ``auto`` covers only ``baseline``, which is what trained before."""
    if isinstance(source, StagesConfig):
        return _Stages(source, catalog)
    if isinstance(source, BAdamConfig):
        return _BAdam(source, model, catalog, baseline)
    if isinstance(source, LisaConfig):
        return _Lisa(source, model, catalog, baseline)
    return _Function(source, catalog)


class _Function(Schedule):
    """Wraps a user's function, whose selection is resolved and checked step by step."""

    def __init__(self, function: Callable[[int], Selection], catalog: Catalog) -> None:
        self._function = function
        self._catalog = catalog

    def at(self, step: int) -> Phase:
        selected = _resolve(self._function(step), self._catalog, f"the schedule's selection for step {step}")
        return Phase(name_some(self._catalog.labels(selected), limit=3), selected)

    def parts(self) -> list[Phase]:
        return []

    def may_train(self) -> set[str]:
        return {name for name, tensor in self._catalog.tensors.items() if tensor.can_train and not tensor.peft_base}


class _Stages(Schedule):
    """Holds the first step and the resolved selection of each stage."""

    def __init__(self, config: StagesConfig, catalog: Catalog) -> None:
        self._starts = [stage.step for stage in config.stages]
        self._phases = [
            Phase(f"stage {index}", _resolve(stage.trainable, catalog, f"schedule.stages[{index}]"), (index,))
            for index, stage in enumerate(config.stages)
        ]

    def at(self, step: int) -> Phase:
        return self._phases[bisect_right(self._starts, step) - 1]

    def parts(self) -> list[Phase]:
        return self._phases

    def starts(self, steps: int) -> Iterable[int]:
        return [start for start in self._starts if start < steps]

    def typical_steps(self) -> int:
        return self._starts[-1] + max(self._starts[-1] // len(self._starts), 1)


class _Rotation(Schedule):
    """Holds the blocks and the selection that always trains. A subclass chooses the blocks for each interval."""

    def __init__(
        self, config: BAdamConfig | LisaConfig, model: nn.Module, catalog: Catalog, baseline: RowsByName
    ) -> None:
        self._every, self._seed, self._catalog = config.every, config.seed, catalog
        if config.blocks == "auto":
            blocks = _auto_blocks(model, catalog, baseline)
        else:
            blocks = [
                (block if isinstance(block, str) else f"block {i}", _resolve(block, catalog, f"schedule.blocks[{i}]"))
                for i, block in enumerate(config.blocks)
            ]
        self._blocks = [Phase(label, selected, (index,)) for index, (label, selected) in enumerate(blocks)]
        if config.always == "auto":
            self._always = reduce(subtract, (block.selected for block in self._blocks), baseline)
        else:
            self._always = _resolve(config.always or [], catalog, "schedule.always", may_be_empty=True)

    @abstractmethod
    def _draw(self, interval: int) -> Iterable[int]: ...

    def at(self, step: int) -> Phase:
        indices = tuple(sorted(self._draw(step // self._every)))
        blocks = [self._blocks[index] for index in indices]
        selected = reduce(unite, (block.selected for block in blocks), self._always)
        return Phase(name_some(block.label for block in blocks), self._catalog.ordered(selected), indices)

    def parts(self) -> list[Phase]:
        return [*self._blocks, Phase("always", self._always)] if self._always else self._blocks

    def starts(self, steps: int) -> Iterable[int]:
        return range(0, steps, self._every)

    def typical_steps(self) -> int:
        return self._every * len(self._blocks)

    def _uniforms(self, draw: int) -> list[float]:
        """Draws one number for each block. Only ``random()`` is guaranteed to be the same in every Python version."""
        generator = random.Random(f"{self._seed}:{draw}")
        return [generator.random() for _ in self._blocks]


class _BAdam(_Rotation):
    """Trains one block in each interval, and visits every block once in each pass."""

    def __init__(self, config: BAdamConfig, model: nn.Module, catalog: Catalog, baseline: RowsByName) -> None:
        super().__init__(config, model, catalog, baseline)
        self._order = config.order

    def _draw(self, interval: int) -> Iterable[int]:
        finished_passes, position = divmod(interval, len(self._blocks))
        order = list(range(len(self._blocks)))
        if self._order == "random":
            order.sort(key=self._uniforms(finished_passes).__getitem__)
        return [order[-1 - position if self._order == "descending" else position]]


class _Lisa(_Rotation):
    """Holds the blocks' sampling weights, and draws blocks without replacement for each interval."""

    def __init__(self, config: LisaConfig, model: nn.Module, catalog: Catalog, baseline: RowsByName) -> None:
        super().__init__(config, model, catalog, baseline)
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

    def _draw(self, interval: int) -> Iterable[int]:
        # Taking the smallest exponential variates, with the weights as rates, is a weighted draw without replacement.
        uniforms = self._uniforms(interval)
        return sorted(self._candidates, key=lambda i: -math.log1p(-uniforms[i]) / self._weights[i])[: self._count]


def _auto_blocks(model: nn.Module, catalog: Catalog, baseline: RowsByName) -> list[tuple[str, RowsByName]]:
    layers = find_layers(model)
    if not layers:
        raise ConfigError("schedule.blocks is 'auto', and the model has no repeated layers; list the blocks")
    blocks = [(path, intersect({t.name: t.all_rows for t in catalog.match(path)}, baseline)) for path in layers]
    if not any(selected for _, selected in blocks):
        raise ConfigError(
            f"schedule.blocks is 'auto', which covers only what requires a gradient, and nothing in "
            f"{name_some(layers)} does; thaw them first, or list the blocks"
        )
    return [(path, selected) for path, selected in blocks if selected]


def _resolve(selection: Selection, catalog: Catalog, where: str, may_be_empty: bool = False) -> RowsByName:
    try:
        selected = resolve(selection, catalog)
    except SelectionError as error:
        raise SelectionError(f"{where}: {error}") from None
    if not selected and not may_be_empty:
        raise SelectionError(f"{where} selects nothing")
    return selected
