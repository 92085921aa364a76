"""What a schedule is, and the two kinds that are given step by step: stages, and a function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from ..errors import SelectionError
from ..selection import Catalog, Part, Selected, Selection, TensorInfo, describe, resolve, union, whole
from .config import StagesConfig

PartOf = tuple[TensorInfo, Part]
Norms = Mapping[TensorInfo | PartOf, float]


@dataclass(frozen=True)
class Phase:
    """The selection that trains during a range of steps, or one block of that selection."""

    label: str
    selected: Selected
    indices: tuple[int, ...] = ()
    """The indices of the blocks, or the index of the stage."""


class Schedule(ABC):
    """A function from the step count to a selection. Every rank and every resume gets the same answer."""

    @abstractmethod
    def at(self, step: int) -> Phase:
        """Returns what trains once ``step`` optimizer steps have been taken or skipped."""

    @abstractmethod
    def parts(self) -> list[Phase]:
        """Returns the blocks or stages that phases are made of, as far as they are known in advance."""

    def watched(self, step: int) -> list[PartOf]:
        """Returns the parts of trainable tensors whose own gradient norms ``observe`` needs."""
        return []

    def observe(self, step: int, norms: Norms) -> None:  # noqa: B027
        """Is told the gradient norm of each trainable tensor and each watched part, in a step that was applied."""

    def preview(self, steps: int) -> Iterator[tuple[range, Phase]]:
        """Yields the phases of the first ``steps`` steps."""
        return ((range(start, stop), self.at(start)) for start, stop in pairwise([*self.starts(steps), steps]))

    def starts(self, steps: int) -> Iterable[int]:
        """Returns the steps below ``steps`` at which a phase may begin."""
        return range(steps)

    def typical_steps(self) -> int:
        """Returns a number of steps that is enough to show how the schedule behaves."""
        return 1

    def may_train(self) -> Selected:
        """Returns what the schedule is expected to train at some time."""
        return self.reach()

    def reach(self) -> Selected:
        """Returns all that the schedule may ever select."""
        return union((part.selected for part in self.parts()), widen=True)


class Function(Schedule):
    """Wraps a user's function, whose selection is resolved and checked step by step."""

    def __init__(self, function: Callable[[int], Selection], catalog: Catalog) -> None:
        self._function = function
        self._catalog = catalog

    def at(self, step: int) -> Phase:
        selected = resolve_part(self._function(step), self._catalog, f"the schedule's selection for step {step}")
        return Phase(describe(selected, limit=3), selected)

    def parts(self) -> list[Phase]:
        return []

    def may_train(self) -> Selected:
        return whole(tensor for tensor in self._catalog if tensor.can_train and not tensor.peft_base)

    def reach(self) -> Selected:
        return whole(self._catalog)


class Stages(Schedule):
    """Holds the first step and the resolved selection of each stage."""

    def __init__(self, config: StagesConfig, catalog: Catalog) -> None:
        self._starts = [stage.step for stage in config.stages]
        self._phases = [
            Phase(f"stage {index}", resolve_part(stage.trainable, catalog, f"schedule.stages[{index}]"), (index,))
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


def resolve_part(selection: Selection, catalog: Catalog, where: str, may_be_empty: bool = False) -> Selected:
    try:
        selected = resolve(selection, catalog)
    except SelectionError as error:
        raise SelectionError(f"{where}: {error}") from None
    if not selected and not may_be_empty:
        raise SelectionError(f"{where} selects nothing")
    return selected
