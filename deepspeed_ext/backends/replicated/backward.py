"""Decides in which backward passes the gradients are reduced."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch

from ... import compat
from ...distributed.agreement import ToCompare, agree, agree_and_ask
from ...distributed.collectives import gather_objects
from ...training.job import TrainingJob
from .reduction import Reduction

_of_all_engines: WeakSet[Backward] = WeakSet()
_serials = itertools.count(1)


class Backward:
    """Begins and finishes the rounds of one engine. See Note [Rounds]."""

    def __init__(self, job: TrainingJob, reduction: Reduction, during_backward: bool) -> None:
        """Without ``during_backward`` a round follows the backward, and cannot cross the model's own collectives."""
        self.engine_name = f"number {gather_objects(job.backend.group, next(_serials))[0]}"
        """The ranks compare it, since two engines' buckets may well have the same size."""
        self._job = job
        self._reduction = reduction
        self._during_backward = during_backward
        self._in_engine_backward = self._in_autograd_grad = False
        _of_all_engines.add(self)

    @property
    def reduces(self) -> bool:
        """Whether a backward that began now would communicate before it ends."""
        return self._during_backward and compat.reduces_gradients_now(self._job.engine) and not self._must_wait()

    @contextmanager
    def of_engine(self) -> Iterator[None]:
        """Goes around ``engine.backward``, once the ranks have agreed that all are in it."""
        self._begin()
        self._in_engine_backward = True
        try:
            yield
            self._reduction.finish()
        finally:
            self._in_engine_backward = False
            self._reduction.abandon()

    def on_model_output(self) -> None:
        """Autograd has reached an output of the model, perhaps in a plain ``loss.backward()``."""
        self._in_autograd_grad = not self._in_engine_backward and not torch.autograd._is_checkpoint_valid()
        if self._in_engine_backward or self._in_autograd_grad:
            return
        if not self._reduction.in_round and any(param.requires_grad for param in self._reduction.local.entries):
            if self.reduces:
                agree(self._job.backend.group, "backward()", self._prepare, self._to_compare)
            self._begin()
        torch.autograd.Variable._execution_engine.queue_callback(self._reduction.finish)

    def reduce_if_due(self) -> None:
        """The engine asks for it after every backward, and a script may too."""
        if self._in_autograd_grad:  # a rank may call that alone
            self._in_autograd_grad = False
            return
        self._reduction.finish()
        if self._job.window.unreduced and compat.is_reduction_due(self._job.engine) and not self._must_wait():
            self.reduce_the_rest("reducing gradients")

    def reduce_the_rest(self, operation: str) -> None:
        """Call it on every rank. It covers a backward that the engine did not see, and gradients set by hand."""
        reduction = self._reduction
        reduction.abandon()
        if self._on_any_rank(operation, reduction.has_local_gradients):
            reduction.begin()
            reduction.finish()

    def is_ready_for_step(self) -> bool:
        """Call it on every rank. In the usual step, its one all-reduce replaces the checks of gradients and flags."""

        def has_work() -> bool:
            return self._reduction.has_local_gradients() or not self._job.auto_refresh.is_ready_for_step()

        return not self._on_any_rank("step()", has_work)

    def _on_any_rank(self, operation: str, question: Callable[[], bool]) -> bool:
        return agree_and_ask(self._job.backend.group, operation, self._prepare, self._to_compare, question)[1]

    def _must_wait(self) -> bool:
        """One backward may pass through two engines' models, and ranks could interleave their buckets differently."""
        return any(other._in_engine_backward or other._reduction.in_round for other in _of_all_engines - {self})

    def _to_compare(self, _: None) -> ToCompare:
        return {"the engine": self.engine_name, **self._job.window.to_compare()}

    def _prepare(self) -> None:
        self._job.condition.require_sound()
        self._job.reload_gradients()

    def _begin(self) -> None:
        self._in_autograd_grad = False
        self._reduction.before_backward()
        if self.reduces:
            self._reduction.begin()
