"""Predicts the order of a forward from the last one, and of a backward from its forward. See Note [Gathering]."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, field

from torch import nn

from ....compat import is_inside_gathered_parameters
from .units import Unit


@dataclass
class _Pass:
    begun: list[Unit] = field(default_factory=list)
    ended: list[Unit] = field(default_factory=list)
    """The units that ran with gradients. Backward reaches them in the reverse of this order."""
    below_trainable: int = 0
    """How many of those had ended before anything trainable ran. Backward usually stops short of them."""


class Predictor:
    """Remembers what ran. A forward's order does not depend on what trains, so a switch forgets nothing."""

    def __init__(self) -> None:
        self.trainable: Set[nn.Parameter] = frozenset()
        self._forwards: dict[Unit, list[Unit]] = {}
        self._waiting: dict[Unit, _Pass] = {}
        """The passes that the next backward will go through, by their outermost units."""
        self._pass = _Pass()
        self._trainable_ran = False
        self._backward: list[Unit] = []
        self._last_backward: tuple[list[Unit], list[Unit]] = ([], [])
        """The order that was predicted for the last backward, and the one that ran, with its recomputed forwards."""

    def follow_trainable(self, params: Set[nn.Parameter]) -> None:
        self.trainable = params

    def begin_pass(self, outermost: Unit, is_model: bool, with_gradients: bool) -> tuple[list[Unit], list[Unit]]:
        """Returns the units of this forward, and those of its backward."""
        self._pass = _Pass()
        forward = self._forwards.get(outermost, [])
        if not with_gradients:
            return forward, []
        if is_model:
            self.forget_passes()
        self._waiting.pop(outermost, None)
        self._waiting[outermost] = self._pass
        trains = (index for index, unit in enumerate(forward) if self._trainable_ran or self._trains(unit))
        return forward, forward[next(trains, len(forward)) :][::-1]

    def end_pass(self, outermost: Unit) -> None:
        # One rank may run a pass alone inside GatheredParameters, and must not predict differently afterwards.
        if not all(is_inside_gathered_parameters(param) for unit in self._pass.begun for param in unit.own):
            self._forwards[outermost] = self._pass.begun

    def begin_unit(self, unit: Unit, with_gradients: bool) -> None:
        self._pass.begun.append(unit)
        self._trainable_ran = self._trainable_ran or (with_gradients and self._trains(unit))

    def end_unit(self, unit: Unit, with_gradients: bool) -> None:
        if with_gradients:
            self._pass.ended.append(unit)
            self._pass.below_trainable += not self._trainable_ran

    def begin_backward(self) -> list[Unit]:
        """If the last backward had this same prediction, the order in which it really ran is the better guess."""
        self._backward = []
        predicted, ran = self._last_backward
        return ran if predicted == self.backward() else self.backward()

    def backward(self, to_the_bottom: bool = False) -> list[Unit]:
        passes = self._waiting.values()
        return [unit for one in passes for unit in one.ended[0 if to_the_bottom else one.below_trainable :]][::-1]

    def in_backward(self, unit: Unit) -> None:
        self._backward.append(unit)

    def end_backward(self) -> None:
        self._last_backward = (self.backward(), list(self._backward))
        self.forget_passes()

    def forget_passes(self) -> None:
        self._waiting, self._trainable_ran = {}, False

    def forget_model(self) -> None:
        self._forwards, self._last_backward = {}, ([], [])
        self.forget_passes()

    def _trains(self, unit: Unit) -> bool:
        return not self.trainable.isdisjoint(unit.params())
