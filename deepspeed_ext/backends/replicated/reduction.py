"""Takes the ranks' local gradients to the slots. See Note [Rounds]."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from ...compat import current_device
from ...distributed.collectives import Group, highest, is_alone
from ...runtime.backend import HeldGradients, Sent
from ...runtime.window import GradientWindow
from ...state.shard import Shard
from ...state.trainable_state import TrainableState
from ..buckets import Bucket, Entry, fill_buckets, start_reduction
from .local_gradients import LocalGradients
from .order import Round, by_arrival


class ReductionOptions(NamedTuple):
    group: Group
    bucket_size: int
    reduce_scatter: bool
    overlap: bool
    divisor: float
    communication_dtype: Callable[[nn.Parameter], torch.dtype]
    gradient_dtype: Callable[[nn.Parameter], torch.dtype]
    is_boundary: Callable[[], bool]
    """Whether this is the window's last micro-batch."""


class _InFlight(NamedTuple):
    bucket: Bucket
    sent: torch.Tensor
    result: torch.Tensor
    work: Any


class RoundReduction:
    """Owns the buckets, their order and the round in progress. At most one bucket is in flight.

    It has no stream of its own. The process group orders an asynchronous collective after the work that is queued.
    """

    def __init__(self, options: ReductionOptions, state: TrainableState, window: GradientWindow) -> None:
        self.local = LocalGradients(window, options.gradient_dtype, self._on_gradient)
        self._options = options
        self._state = state
        self._window = window
        self._buckets: list[Bucket] = []
        self._round: Round | None = None
        self._in_flight: _InFlight | None = None
        crosses = state.host_gradients and not get_accelerator().is_synchronized_device()
        self._copied = get_accelerator().Event() if crosses else None
        """It happens when all gradients so far have arrived in the host's slots."""
        self.sent = Sent(0, None)

    @property
    def in_round(self) -> bool:
        return self._round is not None

    def follow(self, entries: list[Entry]) -> None:
        """``entries`` are in the model's order, which backward roughly reverses."""
        ordered = [entry for entry in entries[::-1] if entry.numel]
        if {entry.param for entry in ordered} == self.local.entries.keys():  # keep an order that has been learnt
            places = {param: place for place, param in enumerate(self.local.entries)}
            ordered.sort(key=lambda entry: places[entry.param])
        self._arrange(ordered)

    def has_local_gradients(self) -> bool:
        return self._window.unreduced or any(map(self.local.has, self.local.entries))

    def before_backward(self) -> None:
        """More local gradients are about to come."""
        self._window.hold_unreduced()  # also on a rank whose batch uses nothing that trains

    def begin(self) -> None:
        """Every rank must begin a round, and finish it."""
        self._window.hold_unreduced()
        self._round = self._round or Round(self._buckets, self._options.bucket_size)

    @torch.no_grad()
    def finish(self) -> None:
        if (current := self._round) is None:
            return
        self._send_all(current.rest())
        params = list(self.local.entries)
        own: list[list[Any]] = [
            [param in current.sent for param in params],
            list(map(self.local.has, params)),
            [current.arrivals.get(param, 0) for param in params],
        ]
        sent, late, arrivals = highest(self._options.group, own)
        if any(late):
            entries = self.local.entries
            self._send_all(self._fill(entries[param] for param, is_late in zip(params, late, strict=True) if is_late))
            self._arrange([entries[param] for param in by_arrival(params, arrivals)])
        self._round = None
        received = (param for param, *flags in zip(params, sent, late, strict=True) if any(flags))
        self._window.receive(received, all_reduced=True)

    def abandon(self) -> None:
        """Backward has raised. What it has sent is kept, and the rest waits for the next round.

        It does not wait for the bucket in flight, which the other ranks may never send.
        """
        if self._round:
            self._window.receive(self._round.sent)
            self._round = None

    def discard(self, params: Collection[nn.Parameter] | None = None) -> None:
        self.abandon()
        if params is not None:
            self._land()
        self._in_flight = None
        self.local.discard(params)
        self._state.forget_gradients(params)

    def fill_slots(self) -> None:
        """Make every slot hold the window's reduced gradient so far. It is local."""
        self._land()
        if self._copied is not None:
            self._copied.synchronize()
        self._state.fill_slots()

    def held(self) -> HeldGradients:
        self.fill_slots()
        return HeldGradients(self._window.received, self._local_parts())

    def restore(self, shard: Shard, reduced: torch.Tensor | None, local: torch.Tensor | None) -> None:
        if reduced is not None:
            self._state.set_gradient(shard, reduced)
            self._window.receive([shard.param])
        if local is not None:
            self.local.put(shard.param, local, in_grad=False)

    def _local_parts(self) -> dict[nn.Parameter, torch.Tensor]:
        return {param: self.local.peek(param) for param in filter(self.local.has, self.local.entries)}

    def catch_up(self, furthest: Sent) -> None:
        if self.sent.collectives < furthest.collectives:
            shape, dtype, by_rank = furthest.last
            zeros = torch.zeros(shape, dtype=getattr(torch, dtype), device=current_device())
            self._start(zeros, by_rank)[1].wait()
        self._land()

    def _arrange(self, entries: list[Entry]) -> None:
        self.local.watch(entries)
        self._buckets = self._fill(entries)

    def _fill(self, entries: Iterable[Entry]) -> list[Bucket]:
        options = self._options
        return fill_buckets(entries, options.bucket_size, options.communication_dtype, options.reduce_scatter)

    @torch.no_grad()
    def _on_gradient(self, param: nn.Parameter) -> None:
        self._window.hold_unreduced()
        for bucket in self._round.arrive(param) if self._round else ():
            self._send(bucket)
        self._hold(param)

    def _hold(self, param: nn.Parameter) -> None:
        if not self._round or self.local.entries[param].packed:
            self.local.set_aside(param)

    def _send_all(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            self._send(bucket)
        self._land()

    def _send(self, bucket: Bucket) -> None:
        matrix = bucket.filled(self._take, current_device())
        if self._options.divisor != 1:
            matrix.div_(self._options.divisor)  # first, so that a 16-bit sum does not overflow
        self._land()
        self._in_flight = _InFlight(bucket, matrix, *self._start(matrix, bucket.by_rank))
        if not self._options.overlap:
            self._land()

    def _start(self, matrix: torch.Tensor, by_rank: bool) -> tuple[torch.Tensor, Any]:
        """Returns the result, and the work to wait for."""
        group = self._options.group
        if is_alone(group):
            return matrix[0], None
        self.sent = Sent(self.sent.collectives + 1, (matrix.shape, str(matrix.dtype).removeprefix("torch."), by_rank))
        return start_reduction(matrix, by_rank, group, async_op=True)

    def _take(self, entry: Entry) -> torch.Tensor | None:
        if (gradient := self.local.take(entry.param)) is not None and self._round:
            self._round.sent.add(entry.param)
        return gradient

    @torch.no_grad()
    def _land(self) -> None:
        flight, self._in_flight = self._in_flight, None
        if flight is None:
            return
        if flight.work is not None:
            flight.work.wait()
        for entry, reduced in flight.bucket.pieces(flight.result):
            self._store(entry, reduced, flight.bucket.by_rank)
        if self._copied is not None:
            self._copied.record()

    def _store(self, entry: Entry, reduced: torch.Tensor, is_own: bool) -> None:
        self._state.add_gradient(entry.shard, reduced if is_own else reduced[entry.own], self._options.is_boundary())
