"""The ``experts`` schedule, which trains the experts that receive the most tokens. The idea is that of ESFT."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any

from ..errors import ConfigError, SwitchError, name_some
from ..selection import Selected, intersect, refuse_crossing, union, whole
from ..selection.experts import ExpertLayer, find_experts
from .blocks import Subject, resolve_always
from .config import ExpertsConfig
from .schedule import Phase, Schedule


@dataclass
class LayerRouting:
    """One layer's record, with an item for each expert."""

    name: str
    counting: list[int]
    """The tokens of all ranks since the last choice. Each rank may hold more, which it has yet to add."""
    counted: list[int]
    """The tokens that the last choice was made from."""
    trained: list[int]
    """The steps in which the schedule has trained it."""


@dataclass
class RoutingState:
    """What the routers have done, which is the same on all ranks."""

    layers: list[LayerRouting] = field(default_factory=list)
    steps: int = 0
    """The steps since the last choice, or since the probe began."""
    choices: int = 0

    def record(self) -> dict[str, Any]:
        return asdict(self)

    def restore(self, record: Mapping[str, Any]) -> None:
        self.layers = [LayerRouting(**layer) for layer in record["layers"]]
        self.steps, self.choices = record["steps"], record["choices"]

    def fit(self, layers: Sequence[ExpertLayer]) -> None:
        """Layers go by position, since a wrapper renames them. With other layers the probe begins again."""
        if [len(own.counting) for own in self.layers] != [layer.count for layer in layers]:
            self.layers = [LayerRouting(layer.path, *([0] * layer.count for _ in range(3))) for layer in layers]
            self.steps = self.choices = 0


class Experts(Schedule):
    """Chooses from the counts in its state, so ``at`` answers only for the step that is under way or next."""

    def __init__(self, config: ExpertsConfig, subject: Subject, state: RoutingState) -> None:
        self._config, self._catalog, self._state = config, subject.catalog, state
        if not (found := find_experts(subject.catalog)):
            raise ConfigError(
                "the experts schedule needs a mixture of experts, and the model has no list of modules and no fused "
                "tensors called 'experts'"
            )
        self.layers = [layer for layer in found if not subject.baseline.keys().isdisjoint(layer.tensors)]
        if not self.layers:
            raise ConfigError(
                f"nothing in {name_some(layer.path for layer in found)} requires a gradient; thaw them first"
            )
        self._pool = intersect(whole(tensor for layer in self.layers for tensor in layer.tensors), subject.baseline)
        self.always = resolve_always(config, subject, self._pool)
        for tensor, part in (entry for layer in self.layers for entry in layer.select([0]).items()):
            for given in (self._pool.get(tensor), self.always.get(tensor)):
                refuse_crossing(tensor, part, given, ". The experts schedule divides a fused tensor by its experts")
        state.fit(self.layers)
        self._latest: tuple[int, list[list[int]], Phase] | None = None

    @property
    def is_counting(self) -> bool:
        return not self._state.choices or self._config.every is not None

    def at(self, step: int) -> Phase:
        return self._choice()[1]

    def add_counts(self, counts: Sequence[Sequence[int]]) -> None:
        for layer, added in zip(self._state.layers, counts, strict=True):
            layer.counting = [sum(pair) for pair in zip(layer.counting, added, strict=True)]

    def count_step(self, applied: bool) -> bool:
        """Returns whether ``choose`` is due."""
        for layer, chosen in zip(self._state.layers, self._choice()[0], strict=True):
            for index in chosen:
                layer.trained[index] += applied
        self._state.steps += 1
        limit = self._config.every if self._state.choices else self._config.probe_steps
        return limit is not None and self._state.steps >= limit

    def choose(self) -> None:
        """Call it once all ranks' counts have been added."""
        state = self._state
        if not any(any(layer.counting) for layer in state.layers):
            raise SwitchError(
                f"the experts schedule has seen no token reach an expert in {state.steps} steps. It needs experts that "
                "are called as modules: those of a list with their tokens, and fused ones with each token's experts"
            )
        for layer in state.layers:
            layer.counted, layer.counting = layer.counting, [0] * len(layer.counting)
        state.steps, state.choices = 0, state.choices + 1

    def parts(self) -> list[Phase]:
        return [Phase("always", self.always)] if self.always else []

    def preview(self, steps: int) -> Iterator[tuple[range, Phase]]:
        """The worst case: even routing trains the most, and the same experts in each layer load the same ranks."""
        probe = self._config.probe_steps
        yield range(min(probe, steps)), self._phase([[] for _ in self.layers])
        if steps > probe:
            chosen = [most_used([1] * layer.count, self._config.share) for layer in self.layers]
            yield range(probe, steps), self._phase(chosen)

    def typical_steps(self) -> int:
        return 10 * self._config.probe_steps

    def may_train(self) -> Selected:
        """Most experts never train, and a checkpoint may leave those to the base model."""
        return self.always

    def reach(self) -> Selected:
        return union([self.always, self._pool])

    def _choice(self) -> tuple[list[list[int]], Phase]:
        if self._latest is None or self._latest[0] != self._state.choices:
            chosen = [most_used(layer.counted, self._config.share) for layer in self._state.layers]
            self._latest = self._state.choices, chosen, self._phase(chosen)
        return self._latest[1:]

    def _phase(self, chosen: list[list[int]]) -> Phase:
        experts = [intersect(layer.select(own), self._pool) for layer, own in zip(self.layers, chosen, strict=True)]
        count, total = sum(map(len, chosen)), sum(layer.count for layer in self.layers)
        label = f"{count:,} of {total:,} experts" if count else "no expert while their tokens are counted"
        return Phase(label, self._catalog.ordered(union([self.always, *experts])))


def most_used(counts: Sequence[int], share: float) -> list[int]:
    """The fewest experts that have received this share of the tokens. Of two with as many, the lower comes first."""
    needed, chosen = math.ceil(Fraction(str(share)) * sum(counts)), []
    for index in sorted(range(len(counts)), key=lambda index: -counts[index]):
        if needed > 0:
            chosen.append(index)
            needed -= counts[index]
    return sorted(chosen)
