"""Puts together the objects that serve one engine."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from deepspeed.accelerator import get_accelerator

from ..compat import Engine
from ..distributed.comparing import digest
from ..model.pending_requests import clear_requests
from ..runtime.backend import Backend
from ..runtime.condition import Condition
from ..runtime.context import Runtime
from ..runtime.coordinator import Coordinator, Vote
from ..runtime.passes import Passes
from ..runtime.step import OptimizerStep
from ..runtime.window import GradientWindow
from ..state.offloaded_state import OffloadedState, StateKind
from ..state.placement import Placement
from ..state.trainable_state import TrainableState
from ..switching.reporter import Reporter
from ..switching.sequence import SwitchSequence
from ..switching.startup import Startup
from ..switching.switcher import Switcher
from .auto_refresh import STEP, AutoRefresh
from .optimizer_methods import OptimizerMethods
from .routing import Routing

_STATE_KEYS = (
    "which tensors the optimizer has state for. Every rank steps all of them, so use a form of the optimizer that does "
    "not share out its work among the ranks"
)


class TrainingJob:
    """Owns all that the package keeps for one engine, from ``initialize`` to ``destroy``. There is one on each rank.

    Other packages read the trainable set and its cohorts from ``state``, and change them through ``switcher``.
    """

    def __init__(self, engine: Engine, backend: Backend, startup: Startup) -> None:
        self.engine, self.backend, self.config, self.index = engine, backend, startup.config, startup.index
        self.schedule_state = startup.schedule_state
        """This state outlasts a schedule, since a script may call ``set_schedule`` after it loads a checkpoint."""
        self.window, self.coordinator = GradientWindow(engine, backend), Coordinator(backend.group)
        self.passes, self.condition, self.reporter = Passes(), Condition(), Reporter(engine, self.index)
        self.state = state = TrainableState(
            startup.rule, backend.state_options, startup.rates, self.index, self.coordinator.confirm
        )
        state.follow_model(self.index.catalog, backend.shard)
        self.index.start(startup.unlisted)
        self.offloaded = OffloadedState(state, lambda: backend.reduce_into(state.slots))
        runtime = Runtime(backend, state, self.offloaded, self.window, self.coordinator, self.condition)
        self.optimizer_step = OptimizerStep(runtime)
        self.sequence = SwitchSequence(runtime)
        self.switcher = Switcher(engine, runtime, self.sequence, self.reporter, startup)
        self.auto_refresh = AutoRefresh(self)
        self.routing = Routing(engine.module, lambda: self.switcher.source.experts, state, self.coordinator)
        self.optimizer_methods = OptimizerMethods(runtime)

    def start(self, startup: Startup) -> None:
        """Allocates the first trainable set, so call it on every rank."""
        self.switcher.start(startup.plan, startup.note)
        self.routing.follow_schedule()
        clear_requests(self.engine.module)

    def stop(self) -> None:
        """Free all state, and take our hooks off the model."""
        # An engine may be destroyed again long after another has taken over the model.
        if not self.condition.stopped:
            self.condition.stop()
            self.auto_refresh.stop()
            self.routing.stop()
            self.window.close()
            active = self.state.active
            self.sequence.free_everything()
            self.index.stop()
            self.switcher.source.hand_back(active)

    @contextmanager
    def vote_on_gradients(self, operation: str) -> Iterator[Vote]:
        """Before the ranks reduce or use gradients, they must have made the same passes and hold the same ones."""
        with self.coordinator.vote(operation) as vote:
            self.condition.require_sound()
            self.offloaded.reload(everything=False)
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
        source, step = self.switcher.source, self.optimizer_step
        with self.optimizer_methods.inside_a_call():
            has_updated = step.run(
                anything_trains and bool(self.state.active), source.watched(self.engine.global_steps)
            )
        self.routing.after_step(has_updated)
        if has_updated:
            self._compare_fresh_state()
            self.index.history.count_step(self.state.active)
            source.observe(self.engine.global_steps, step.norms | step.norms_of_parts)
        self.sequence.park_what_has_rested()
        self.reporter.after_step(self.state.active, self.optimizer_step.norms)
        self.auto_refresh.after_step()

    def _compare_fresh_state(self) -> None:
        """An optimizer that shares out its work by itself has state on some ranks only, which a save would lose."""
        state = self.state
        if state.rule.placement is Placement.EVERY_RANK and any(cohort.steps == 1 for cohort in state.store.active):
            with self.coordinator.vote(STEP) as vote:
                keys = [sorted(map(str, cohort.state.entries)) for cohort in state.store.active]
                vote.must_match[_STATE_KEYS] = digest(keys)

    @torch.inference_mode(False)
    def offload_states(self, kinds: Collection[StateKind], pinned: bool) -> None:
        """Moves state to the host without communicating. Whatever needs the state calls ``offloaded.reload``."""
        get_accelerator().synchronize()
        try:
            self.backend.give_up_memory(
                StateKind.WEIGHTS in kinds, StateKind.GRADIENTS in kinds, StateKind.BUCKETS in kinds
            )
            self.offloaded.offload(kinds, pinned, keep_gradients=self.window.is_open)
        finally:
            get_accelerator().synchronize()
        get_accelerator().empty_cache()


def job_of(optimizer: object) -> TrainingJob | None:
    """The job of an engine's optimizer, if the engine's config has our block."""
    job = getattr(optimizer, "_job", None)
    return job if isinstance(job, TrainingJob) else None
