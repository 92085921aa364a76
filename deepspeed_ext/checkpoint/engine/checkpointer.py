"""The checkpoint methods of an engine."""

from __future__ import annotations

from typing import Any

from ... import compat
from ...errors import UnsupportedError
from ...state.inner_optimizer import hand_over_state_methods
from ...training.job import TrainingJob
from . import rank_state
from .context import CheckpointContext
from .load import load
from .locating import LoadOptions, LoadResult
from .save import save
from .snapshot import SaveOptions
from .startup_check import check_once_scheduler_exists


class Checkpointer:
    """Saves and loads the state of an engine that trains.

    Call ``save``, ``load`` and ``load_state_dict`` on every rank. They raise the same error on all ranks, or on none.
    """

    def __init__(self, job: TrainingJob) -> None:
        """The frozen weights as they are now count as the base model."""
        self._context = CheckpointContext(job)
        hand_over_state_methods(job.state.optimizer, self)
        check_once_scheduler_exists(self._context)

    @property
    def is_running(self) -> bool:
        return not self._context.job.condition.stopped

    def save(self, options: SaveOptions) -> None:
        save(self._context, options)

    def load(self, options: LoadOptions) -> LoadResult:
        return load(self._context, options)

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's optimizer state, without a copy. A rank may call it alone."""
        return rank_state.state_dict(self._context)

    def load_state_dict(
        self, state_dict: Any, load_optimizer_states: bool = True, load_from_fp32_weights: bool = False
    ) -> None:
        """Takes this rank's state and leaves the weights alone, as PyTorch does.

        It also takes DeepSpeed's form, a list with each rank's state. At stage 3 that form sets the weights too.
        """
        context = self._context
        if not load_optimizer_states:
            raise UnsupportedError(
                "load_state_dict always loads the optimizer's state; for the weights alone, use "
                "engine.load_checkpoint or deepspeed_ext.load_full_state_dict"
            )
        if isinstance(state_dict, list) and len(state_dict) == context.world_size:
            state_dict = state_dict[context.rank]
            load_from_fp32_weights |= compat.config_of(context.job.engine).zero_config.stage == 3
        rank_state.load_state_dict(context, state_dict, bool(load_from_fp32_weights))
