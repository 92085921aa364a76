"""Collectives that only some ranks need, in an order of their own, while the other ranks help."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from .collectives import Group, highest

T = TypeVar("T")

_DONE = -1


class Requests(Generic[T]):
    """In each round every rank names a number or none, and all call ``collective`` with the highest."""

    def __init__(self, group: Group, collective: Callable[[int], T]) -> None:
        self._group = group
        self._collective = collective

    def ask(self, number: int) -> T:
        while (granted := highest(self._group, [number])[0]) != number:
            self._collective(granted)
        return self._collective(number)

    def serve(self) -> None:
        """Help with the other ranks' requests until all have finished. Every rank must end with this call."""
        while (granted := highest(self._group, [_DONE])[0]) != _DONE:
            self._collective(granted)
