"""When to prefetch a parameter and when to release it. It needs no process group. See Note [Gathering]."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import nn

from ....compat import GatherLimits, full_shape
from .order import Order
from .prediction import Predictor
from .units import Params, Unit


class WeightSupply(Protocol):
    """What makes parameters whole, and releases them."""

    @property
    def is_prefetching(self) -> bool: ...

    def stays(self, param: nn.Parameter) -> bool:
        """Whether the parameter is kept or persistent, so that a release frees nothing."""

    def is_missing(self, param: nn.Parameter) -> bool:
        """Whether using the parameter would need another all-gather."""

    def prefetch(self, params: Sequence[nn.Parameter]) -> None: ...

    def finish_prefetch(self) -> None: ...

    def request(self, params: Sequence[nn.Parameter]) -> None:
        """Starts to make them whole. If the prefetch has any of them, it counts as requested, and another may start."""

    def finish_request(self) -> None: ...

    def release(self, param: nn.Parameter) -> None: ...


class Policy:
    """Owns the record of which parameters are held and which are idle. Its calls are the same on every rank."""

    def __init__(self, weights: WeightSupply, limits: GatherLimits) -> None:
        self.predictor = Predictor()
        self._weights = weights
        self._limits = limits
        self._order = Order(_size, [])
        self._holders: Counter[nn.Parameter] = Counter()
        self._idle: dict[nn.Parameter, None] = {}
        """Oldest first, which in a forward is the order of the longest wait."""
        self._live: dict[nn.Parameter, int] = {}
        """The elements that each held or idle parameter counts towards ``stage3_max_live_parameters``."""
        self._live_elements = 0

    def is_held(self, param: nn.Parameter) -> bool:
        return param in self._holders

    def is_idle(self, param: nn.Parameter) -> bool:
        return param in self._idle

    # Forward

    def begin_pass(self, outermost: Unit, is_model: bool, with_gradients: bool) -> None:
        self._order = Order(_size, *self.predictor.begin_pass(outermost, is_model, with_gradients))
        if is_model:  # an earlier forward has left some for its backward
            self._release_unneeded()

    def begin_forward(self, unit: Unit, params: Params, with_gradients: bool) -> None:
        self.predictor.begin_unit(unit, with_gradients)
        self._acquire(params, jumped=not self._order.step_to(unit) and self._order.jump_to(unit))

    def end_forward(self, unit: Unit, params: Params, with_gradients: bool) -> None:
        self.predictor.end_unit(unit, with_gradients)
        self.let_go(params)

    def end_pass(self, outermost: Unit, with_gradients: bool, failed: bool = False) -> None:
        """Nothing stays in flight, so that the caller finds each parameter either whole or released."""
        self.predictor.end_pass(outermost)
        if failed:  # the other ranks may have failed before they started the prefetch
            return
        self._weights.finish_prefetch()
        if not with_gradients:
            self.release(param for params in self._order.params for param in params)

    # Backward

    def begin_backward(self, predictable: bool) -> None:
        self._order = Order(_size, self.predictor.begin_backward() if predictable else [])
        if not predictable:
            self.predictor.forget_passes()

    def enter_backward(self, unit: Unit, params: Params, finished: Iterable[Params], recomputing: bool) -> None:
        """``finished`` is let go of first, so that it does not add to the peak."""
        self.predictor.in_backward(unit)
        jumped = False
        if not self._order.step_to(unit) and not recomputing:
            # A gradient is wanted below all that trains, as for a generator in another engine.
            if unit not in self._order and unit in (longer := self.predictor.backward(to_the_bottom=True)):
                self._order = Order(_size, longer)
            jumped = self._order.jump_to(unit)
        self._acquire(params, jumped, finished)

    def end_backward(self, predictable: bool) -> None:
        if predictable:
            self.predictor.end_backward()
        self._order = Order(_size, [])
        self.release(self._idle)

    # Holding and releasing

    def hold(self, params: Iterable[nn.Parameter]) -> None:
        for param in params:
            self._holders[param] += 1
            self._idle.pop(param, None)
            self._count(param)

    def borrow(self, param: nn.Parameter) -> None:
        self.hold([param])
        self._weights.request([param])
        self._weights.finish_request()

    def let_go(self, params: Params) -> None:
        unheld = []
        for param in params:
            self._holders[param] -= 1
            if not self._holders[param]:
                del self._holders[param]
                unheld.append(param)
        self._idle.update(dict.fromkeys(unheld))
        self.release(param for param in unheld if not self._needed_soon(param))
        # A head may exceed the limit by itself. Releasing it just before its own backward would only cost a gather.
        self._make_room(0, self._order.position + 1 if self._limits.reuse_distance else -1)

    def release(self, params: Iterable[nn.Parameter]) -> None:
        """Releases the idle ones among these parameters."""
        for param in list(params):
            if param in self._idle:
                del self._idle[param]
                self._live_elements -= self._live.pop(param)
                self._weights.release(param)

    def release_all(self) -> None:
        self._idle.update(dict.fromkeys(self._holders))
        self._holders.clear()
        self._order = Order(_size, [])
        self.release(self._idle)

    def _acquire(self, params: Params, jumped: bool, finished: Iterable[Params] = ()) -> None:
        self.hold(params)
        for earlier in finished:
            self.let_go(earlier)
        if jumped:  # what was prefetched may have been skipped
            self._release_unneeded()
        self._make_room(0)
        self._weights.request(params)
        try:
            # The next all-gather is queued first, so that the link is not idle while the host deals with this one.
            if self._limits.prefetch and not self._weights.is_prefetching:
                self._prefetch()
        finally:
            self._weights.finish_request()

    def _prefetch(self) -> None:
        """Start one all-gather: the next layer, or as many smaller units as fill the prefetch bucket."""
        order, batch, elements, live = self._order, dict[nn.Parameter, None](), 0, 0
        for position in range(order.first_missing(self._weights.is_missing), order.stop):
            missing = [p for p in order.params[position] if p not in batch and self._weights.is_missing(p)]
            is_layer = order.units[position].is_layer
            elements += sum(map(_size, missing))
            live += sum(_size(param) for param in missing if not self._weights.stays(param))
            if (batch and (is_layer or elements > self._limits.prefetch)) or not self._make_room(live, position):
                break
            batch.update(dict.fromkeys(missing))
            if is_layer:
                break
        for param in batch:
            self._count(param)
            if param not in self._holders:
                self._idle[param] = None
        if batch:
            self._weights.prefetch(list(batch))

    def _release_unneeded(self) -> None:
        self.release(param for param in self._idle if not self._needed_soon(param))

    def _needed_soon(self, param: nn.Parameter) -> bool:
        """Within the reuse distance, or so soon that it would be the next thing to prefetch."""
        order, use = self._order, self._order.next_use(param)
        if use is None:
            return False
        near = order.elements_until(use) < self._limits.reuse_distance
        return near or use <= order.first_missing(self._weights.is_missing)

    def _make_room(self, elements: int, needed_at: int = -1) -> bool:
        """Release idle parameters until these fit, but none that is needed before them."""
        while self._live_elements + elements > self._limits.live:
            oldest = next((param for param in self._idle if self._live[param]), None)
            if oldest is None or ((use := self._order.next_use(oldest)) is not None and use <= needed_at):
                return False
            self.release([oldest])
        return True

    def _count(self, param: nn.Parameter) -> None:
        if param not in self._live:
            self._live[param] = 0 if self._weights.stays(param) else _size(param)
            self._live_elements += self._live[param]


def _size(param: nn.Parameter) -> int:
    return full_shape(param).numel()
