"""The order in which gradients are reduced, and when a rank stops waiting for one.

Note [Rounds]
    Ranks may use different parts of the model, so they cannot reduce gradients as those arrive. In a *round* every rank
    reduces every bucket, in one order, with zeros for what it lacks. A bucket goes as soon as it is complete, or else
    once so much is waiting behind it that stage 2 would no longer save memory. The gradient that it lacked may be one
    that this batch does not use, or it may come *late*. At the end the ranks find out what came late anywhere, reduce
    that too, and take the order of arrival for the next round. So a wrong order costs traffic once, and never changes
    the result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import nn

from ..buckets import Bucket


class Round:
    """This rank's progress through the buckets. See Note [Rounds]."""

    def __init__(self, buckets: Sequence[Bucket], patience: int) -> None:
        """``patience`` is how many elements may wait behind a bucket, apart from the largest tensor among them."""
        self.arrivals: dict[nn.Parameter, int] = {}
        """For each gradient, a number from 1 that grows with the time at which it was last added to."""
        self.sent: set[nn.Parameter] = set()
        self._buckets = buckets
        self._patience = patience
        self._places = {e.param: (number, e.numel) for number, bucket in enumerate(buckets) for e in bucket.entries}
        self._missing = [len(bucket.entries) for bucket in buckets]
        self._behind: dict[nn.Parameter, int] = {}
        self._next = self._count = 0

    def arrive(self, param: nn.Parameter) -> Iterator[Bucket]:
        """Yields the buckets that are due now."""
        number, numel = self._places[param]
        self._missing[number] -= param not in self.arrivals
        self.arrivals[param] = self._count = self._count + 1
        if number > self._next:
            self._behind[param] = numel
        while self._next < len(self._buckets) and (not self._missing[self._next] or self._is_holding_too_much()):
            yield self._advance()

    def rest(self) -> Iterator[Bucket]:
        while self._next < len(self._buckets):
            yield self._advance()

    def _advance(self) -> Bucket:
        self._next += 1
        for entry in self._buckets[self._next].entries if self._next < len(self._buckets) else ():
            self._behind.pop(entry.param, None)
        return self._buckets[self._next - 1]

    def _is_holding_too_much(self) -> bool:
        return sum(self._behind.values()) - max(self._behind.values(), default=0) > self._patience


def by_arrival(params: Sequence[nn.Parameter], arrivals: Sequence[int]) -> list[nn.Parameter]:
    """A parameter whose gradient came on no rank has the number 0, and stays behind the one before it."""
    keys, latest = {}, 0
    for param, arrival in zip(params, arrivals, strict=True):
        keys[param] = latest = arrival or latest
    return sorted(params, key=keys.__getitem__)
