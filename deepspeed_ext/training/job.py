"""Puts together the objects that serve one engine."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from ..compat import Engine
from ..distributed.lockstep import Lockstep
from ..errors import DeepSpeedExtError
from ..model.pending_requests import clear_requests
from ..runtime.backend import Backend
from ..runtime.condition import Condition
from ..runtime.passes import Passes
from ..runtime.window import GradientWindow
from ..state.offloaded_state import OffloadedState, Part
from ..state.trainable_state import TrainableState
from ..switching.advice import Advisor
from ..switching.monitor import StepEvents
from ..switching.sequence import SwitchSequence
from ..switching.startup import Startup
from ..switching.switcher import Switcher
from .auto_refresh import AutoRefresh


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
        self.updates = 0
        """Counts completed calls of ``updating``, to tell whether an error came before or after one."""
        self.gradient_norms: dict[nn.Parameter, float] = {}
        """Those of the last step, for what trained in it."""
        self._last_step: tuple[float, dict[str, float]] = (0.0, {})
        self._step_events = StepEvents(engine)
        self._lockstep = Lockstep(backend.group)
        self.state = TrainableState(
            backend.optimizer, backend.state_options, shards, startup.rates, self._lockstep.confirm
        )
        self._offloaded = OffloadedState(self.state)
        self._sequence = SwitchSequence(
            backend, self.state, self._offloaded, self.window, self._lockstep, self.condition
        )
        self.switcher = Switcher(
            engine, backend, self.state, self.window, self.condition, self.advisor, self._sequence, startup
        )
        self.auto_refresh = AutoRefresh(
            engine, backend, self.switcher, self.state, self.window, self.passes, self.advisor
        )

    def start(self, startup: Startup) -> None:
        """Allocates the first trainable set, so call it on every rank."""
        self.switcher.start(startup.plan)
        clear_requests(self.engine.module)

    def stop(self) -> None:
        """Free all state, and take our hooks off the model."""
        # An engine may be destroyed again long after another has taken over the model.
        if not self.condition.stopped:
            self.condition.stopped = True
            self.auto_refresh.stop()
            self.switcher.stop()

    @contextmanager
    def updating(self) -> Iterator[Lockstep]:
        """Goes around the part of a step that cannot be tried again. If it fails on any rank, it raises on all."""
        self.condition.damage = "an optimizer step was interrupted"
        try:
            with self._lockstep.together("step()"):
                yield self._lockstep
                self._lockstep.confirm()
        except DeepSpeedExtError as error:
            self.condition.damage = f"an optimizer step failed ({error})"
            self.window.discard()
            raise type(error)(f"{error}. Load a checkpoint before you train on") from error
        self.condition.damage = None
        self.updates += 1

    def record_norms(self, norms: Iterable[float]) -> None:
        """They are in the order of the trainable set."""
        state = self.state
        by_name = dict(zip(state.active, norms, strict=True))
        self.gradient_norms = {state.shards[name].param: norm for name, norm in by_name.items()}
        self._last_step = self.switcher.catalog.share(state.active), by_name

    def after_step(self, applied: bool) -> None:
        if applied:
            self.switcher.count_step(self._last_step[1])
        self._sequence.park_what_has_rested()
        self.switcher.log.after_step()
        self.auto_refresh.after_step()

    def report_step(self) -> None:
        """Call it once the engine has counted the step's samples, so that these events line up with its own."""
        self._step_events.send(*self._last_step)

    # These are local, and they are also called by whatever needs the state back.

    @torch.inference_mode(False)
    def offload_states(self, parts: Collection[Part], pinned: bool) -> None:
        get_accelerator().synchronize()
        try:
            self.backend.give_up_memory(Part.WEIGHTS in parts, Part.GRADIENTS in parts, Part.BUCKETS in parts)
            self._offloaded.offload(parts, pinned, keep_gradients=self.window.is_open)
        finally:
            get_accelerator().synchronize()
        get_accelerator().empty_cache()

    @property
    def weights_are_offloaded(self) -> bool:
        return self._offloaded.holds_weights

    def reload_states(self) -> None:
        self._sequence.reload(everything=True)

    def reload_gradients(self) -> None:
        self._sequence.reload(everything=False)


def job_of(optimizer: object) -> TrainingJob | None:
    """The job of an engine's optimizer, if the engine's config has our block."""
    job = getattr(optimizer, "_job", None)
    return job if isinstance(job, TrainingJob) else None
