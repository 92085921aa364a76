"""Decides in which backward passes the gradients are reduced."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch

from ... import compat
from ...distributed.collectives import gather_objects
from ...training.job import TrainingJob
from .reduction import RoundReduction

_of_all_engines: WeakSet[Backward] = WeakSet()
_serials = itertools.count(1)


class Backward:
    """Begins and finishes the rounds of one engine. See Note [Rounds]."""

    def __init__(self, job: TrainingJob, reduction: RoundReduction, during_backward: bool) -> None:
        """Without ``during_backward`` a round follows the backward, and cannot cross the model's own collectives."""
        self.engine_name = f"number {gather_objects(job.backend.group, next(_serials))[0]}"
        """The ranks compare this name, since two engines' buckets may well have the same size."""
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
                with self._job.vote_on_gradients("backward()"):
                    pass
            self._begin()
        torch.autograd.Variable._execution_engine.queue_callback(self._reduction.finish)

    def reduce_if_due(self) -> None:
        """The engine calls it after every backward, and a script may too."""
        if self._in_autograd_grad:  # a rank may call torch.autograd.grad alone
            self._in_autograd_grad = False
            return
        self._reduction.finish()
        if self._job.window.unreduced and compat.is_reduction_due(self._job.engine) and not self._must_wait():
            self._job.reduce_gradients()

    def _must_wait(self) -> bool:
        """One backward may pass through two engines' models, and ranks could interleave their buckets differently."""
        return any(other._in_engine_backward or other._reduction.in_round for other in _of_all_engines - {self})

    def _begin(self) -> None:
        self._in_autograd_grad = False
        self._reduction.before_backward()
        if self.reduces:
            self._reduction.begin()
