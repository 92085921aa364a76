"""Puts together the objects that serve one engine."""

from __future__ import annotations

from ..compat import Engine
from ..state.trainable_state import TrainableState
from .advice import Advisor
from .auto_refresh import AutoRefresh
from .backend import Backend
from .pending_requests import clear_requests
from .startup import Startup
from .switcher import Switcher
from .window import Window


class TrainingJob:
    """Owns all that the package keeps for one engine, from ``initialize`` to ``destroy``. There is one on each rank.

    Other packages read the trainable set and its cohorts from ``state``, and change them through ``switcher``.
    """

    def __init__(self, engine: Engine, backend: Backend, startup: Startup) -> None:
        """Allocates the first trainable set, so call it on every rank."""
        planner, advisor = startup.planner, Advisor()
        shards = [backend.shard(info, planner.params[name]) for name, info in planner.catalog.tensors.items()]
        self.engine = engine
        self.backend = backend
        self.config = startup.config
        self.state = TrainableState(backend.optimizer, backend.state_options, shards)
        self.window = Window()
        clear_requests(engine.module)
        self.switcher = Switcher(engine, backend, self.state, self.window, advisor, startup)
        self.auto_refresh = AutoRefresh(engine, self.switcher, self.state, self.window, advisor)
        self.stopped = False

    def stop(self) -> None:
        """Free all state, and take our hooks off the model."""
        # An engine may be destroyed again long after another has taken over the model.
        if not self.stopped:
            self.stopped = True
            self.auto_refresh.stop()
            self.switcher.stop()


def job_of(optimizer: object) -> TrainingJob | None:
    """The job of an engine's optimizer, if the engine's config has our block."""
    job = getattr(optimizer, "_job", None)
    return job if isinstance(job, TrainingJob) else None
