"""Puts together the objects that serve one engine."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from deepspeed.accelerator import get_accelerator

from ..compat import Engine
from ..model.pending_requests import clear_requests
from ..runtime.backend import Backend
from ..runtime.condition import Condition
from ..runtime.coordinator import Coordinator, Vote
from ..runtime.passes import Passes
from ..runtime.step import OptimizerStep
from ..runtime.window import GradientWindow
from ..state.offloaded_state import OffloadedState, StateKind
from ..state.trainable_state import TrainableState
from ..switching.advice import Advisor
from ..switching.monitor import StepEvents
from ..switching.sequence import SwitchSequence
from ..switching.startup import Startup
from ..switching.switcher import Switcher
from .auto_refresh import STEP, AutoRefresh


class TrainingJob:
    """Owns all that the package keeps for one engine, from ``initialize`` to ``destroy``. There is one on each rank.

    Other packages read the trainable set and its cohorts from ``state``, and change them through ``switcher``.
    """

    def __init__(self, engine: Engine, backend: Backend, startup: Startup) -> None:
        planner = startup.planner
        shards = [backend.shard(info, planner.params[name]) for name, info in planner.catalog.tensors.items()]
        self.engine = engine
        self.backend = backend
        self.config = startup.config
        self.window = GradientWindow(engine, backend)
        self.passes, self.condition, self.advisor = Passes(), Condition(), Advisor()
        self._last_step: tuple[float, dict[str, float]] = (0.0, {})
        self._step_events = StepEvents(engine)
        self.coordinator = Coordinator(backend.group)
        self.state = TrainableState(
            backend.zero.optimizer, backend.state_options, shards, startup.rates, self.coordinator.confirm
        )
        self._offloaded = OffloadedState(self.state, lambda: backend.reduce_into(self.state.slots))
        self.optimizer_step = OptimizerStep(
            backend, self.state, self._offloaded, self.window, self.coordinator, self.condition
        )
        self._sequence = SwitchSequence(
            backend, self.state, self._offloaded, self.window, self.coordinator, self.condition
        )
        self.switcher = Switcher(
            engine,
            backend,
            self.state,
            self.window,
            self.coordinator,
            self.condition,
            self.advisor,
            self._sequence,
            startup,
        )
        self.auto_refresh = AutoRefresh(
            engine, backend, self.switcher, self.state, self.window, self.coordinator, self.passes, self.advisor
        )

    def start(self, startup: Startup) -> None:
        """Allocates the first trainable set, so call it on every rank."""
        self.switcher.start(startup.plan)
        clear_requests(self.engine.module)

    def stop(self) -> None:
        """Free all state, and take our hooks off the model."""
        # An engine may be destroyed again long after another has taken over the model.
        if not self.condition.stopped:
            self.condition.stop()
            self.auto_refresh.stop()
            self.switcher.stop()

    @contextmanager
    def vote_on_gradients(self, operation: str) -> Iterator[Vote]:
        """Before the ranks reduce or use gradients, they must have made the same passes and hold the same ones."""
        with self.coordinator.vote(operation) as vote:
            self.condition.require_sound()
            self.reload_gradients()
            vote.must_match = {**self.backend.describe_passes(), **self.window.to_compare()}
            yield vote

    def reduce_gradients(self, operation: str = "reducing gradients") -> Vote:
        """Covers gradients that a script has set by hand, or that a backward has left. Call it on every rank."""
        local = self.backend.end_backwards()
        with self.vote_on_gradients(operation) as vote:
            vote.local_gradients = local
            vote.must_replan = operation == STEP and not self.auto_refresh.is_ready_for_step()
        if vote.local_gradients:
            self.backend.reduce_local_gradients()
        return vote

    @torch.no_grad()
    def step(self) -> None:
        """In the usual step, one vote shows that there is nothing left to reduce and nothing to switch."""
        vote = self.reduce_gradients(STEP)
        anything_trains = self.auto_refresh.before_step() if vote.local_gradients or vote.must_replan else True
        applied, state = self.optimizer_step.run(anything_trains), self.state
        norms = {state.shard_of(param).name: norm for param, norm in self.optimizer_step.norms.items()}
        self._last_step = self.switcher.catalog.share(state.active), norms
        if applied:
            self.switcher.count_step(norms)
        self._sequence.park_what_has_rested()
        self.switcher.log.after_step()
        self.auto_refresh.after_step()

    def report_step(self) -> None:
        """Call it once the engine has counted the step's samples, so that these events line up with its own."""
        self._step_events.send(*self._last_step)

    # These are local, and they are also called by whatever needs the state back.

    @torch.inference_mode(False)
    def offload_states(self, kinds: Collection[StateKind], pinned: bool) -> None:
        get_accelerator().synchronize()
        try:
            self.backend.give_up_memory(
                StateKind.WEIGHTS in kinds, StateKind.GRADIENTS in kinds, StateKind.BUCKETS in kinds
            )
            self._offloaded.offload(kinds, pinned, keep_gradients=self.window.is_open)
        finally:
            get_accelerator().synchronize()
        get_accelerator().empty_cache()

    @property
    def weights_are_offloaded(self) -> bool:
        return self._offloaded.holds_weights

    def reload_states(self) -> None:
        self._offloaded.reload(everything=True)

    def reload_gradients(self) -> None:
        self._offloaded.reload(everything=False)


def job_of(optimizer: object) -> TrainingJob | None:
    """The job of an engine's optimizer, if the engine's config has our block."""
    job = getattr(optimizer, "_job", None)
    return job if isinstance(job, TrainingJob) else None
