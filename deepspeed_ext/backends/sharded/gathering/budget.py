"""What to keep whole within a budget, and what a step then gathers. It works from shapes alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass

from torch import nn

from ....compat import GatherLimits
from .policy import Policy
from .units import Unit


@dataclass(frozen=True)
class DryRun:
    """Runs the real policy on a model whose units run once each, in the order in which they were defined."""

    units: Mapping[nn.Module, Unit]
    limits: GatherLimits
    persistent: Set[nn.Parameter]
    sizes: Mapping[nn.Parameter, int]
    """The bytes of each whole parameter, in the model's order."""
    micro_batches: int

    def choose(self, budget: float, trainable: Set[nn.Parameter]) -> list[nn.Parameter]:
        """The parameters to keep: first those that save the most all-gathers a step."""
        params = [param for param in self.sizes if param not in self.persistent] if budget else []
        if sum(self.sizes[param] for param in params) <= budget:
            return params
        gathers = self._gathers(trainable, kept=())
        chosen = []
        # A tie goes to the later parameter. Backward passes it whatever trains, so the choice outlasts switches.
        last_use = {param: place for place, param in enumerate(p for unit in self._forward() for p in unit.own)}
        for param in sorted(params, key=lambda p: (gathers[p] - (p in trainable), last_use.get(p, 0)), reverse=True):
            if self.sizes[param] <= budget:
                chosen.append(param)
                budget -= self.sizes[param]
        return chosen

    def gathered_bytes(
        self, trainable: Set[nn.Parameter], kept: Collection[nn.Parameter], packed: Mapping[nn.Parameter, int]
    ) -> int:
        """The size of all that an optimizer step all-gathers. ``packed`` has the bytes of the packed parts."""
        in_place = {param: packed[param] for param in packed.keys() & {*kept, *self.persistent}}
        gathers = self._gathers(trainable, kept).items()
        return sum(in_place.get(param, self.sizes[param]) * count for param, count in gathers)

    def peak_bytes(self, trainable: Set[nn.Parameter]) -> int:
        """What is whole at one time with nothing kept, and room for the buffer that gathers the largest unit."""
        largest = max(sum(self.sizes[param] for param in unit.own) for unit in self.units.values())
        return self._run(trainable, self.persistent).peak + largest

    def _forward(self) -> list[Unit]:
        inner = {module for unit in self.units.values() for module in unit.inside}
        return [unit for module, unit in self.units.items() if unit.own and module not in inner]

    def _gathers(self, trainable: Set[nn.Parameter], kept: Collection[nn.Parameter]) -> Counter[nn.Parameter]:
        staying = {*kept, *self.persistent}
        once = self._run(trainable, staying).gathers
        gathers = Counter({param: count * self.micro_batches for param, count in once.items()})
        gathers.update(staying & trainable)
        return gathers

    def _run(self, trainable: Set[nn.Parameter], staying: Set[nn.Parameter]) -> _CountingWeights:
        weights = _CountingWeights(self.sizes, staying)
        policy = Policy(weights, self.limits)
        policy.predictor.follow_trainable(trainable)
        root, forward = next(iter(self.units.values())), self._forward()
        for _ in range(2):  # the first teaches the policy the order
            policy.release_all()
            weights.gathers.clear()
            policy.begin_pass(root, is_model=True, with_gradients=True)
            for unit in forward:
                policy.begin_forward(unit, unit.own, with_gradients=True)
                policy.end_forward(unit, unit.own, with_gradients=True)
            policy.end_pass(root, with_gradients=True)
        policy.begin_backward(predictable=True)
        backward = policy.predictor.backward()
        for index, unit in enumerate(backward):
            policy.enter_backward(unit, unit.own, [backward[index - 1].own] if index else [], recomputing=False)
        return weights


class _CountingWeights:
    """Stands in for the all-gathers of one micro-batch. What stays is there already."""

    def __init__(self, sizes: Mapping[nn.Parameter, int], staying: Set[nn.Parameter]) -> None:
        self.gathers: Counter[nn.Parameter] = Counter()
        self.peak = self._bytes = sum(sizes[param] for param in staying)
        self._sizes = sizes
        self._staying = staying
        self._whole = set(staying)
        self._in_flight: set[nn.Parameter] = set()

    @property
    def is_prefetching(self) -> bool:
        return bool(self._in_flight)

    def stays(self, param: nn.Parameter) -> bool:
        return param in self._staying

    def is_missing(self, param: nn.Parameter) -> bool:
        return param not in self._whole

    def prefetch(self, params: Sequence[nn.Parameter]) -> None:
        self.request(params)
        self._in_flight = set(params)

    def finish_prefetch(self) -> None:
        self._in_flight = set()

    def request(self, params: Sequence[nn.Parameter]) -> None:
        missing = list(filter(self.is_missing, params))
        self.gathers.update(missing)
        self._whole.update(missing)
        self._bytes += sum(self._sizes[param] for param in missing)
        self.peak = max(self.peak, self._bytes)
        if not self._in_flight.isdisjoint(params):
            self.finish_prefetch()

    def finish_request(self) -> None:
        """What was requested counts as whole at once."""

    def release(self, param: nn.Parameter) -> None:
        if param in self._in_flight:
            self.finish_prefetch()
        if param not in self._staying:
            self._whole.remove(param)
            self._bytes -= self._sizes[param]
