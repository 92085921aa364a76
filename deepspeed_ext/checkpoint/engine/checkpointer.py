"""The checkpoint methods of an engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import compat
from ...errors import UnsupportedError
from ...state.inner_optimizer import hand_over_state_methods
from ...training.job import TrainingJob
from ..storage.directory import StrPath
from . import rank_state
from .context import CheckpointContext
from .load import load
from .save import save
from .snapshot import SaveOptions
from .startup_check import check_once_scheduler_exists
from .weights import LoadOptions


class Checkpointer:
    """``engine.save_checkpoint`` and ``engine.load_checkpoint``, with DeepSpeed's arguments and return values.

    Call them on every rank. They raise the same error on every rank, or on none.
    """

    def __init__(self, job: TrainingJob) -> None:
        """The frozen weights as they are now count as the base model."""
        self._context = CheckpointContext(job)
        hand_over_state_methods(job.state.optimizer, self)
        check_once_scheduler_exists(self._context)

    @property
    def is_running(self) -> bool:
        return not self._context.job.condition.stopped

    def save(self, *args: Any, **kwargs: Any) -> bool:
        save(self._context, save_options_of(self._context.job.engine, *args, **kwargs))
        return True

    def load(
        self, load_dir: StrPath, tag: object = None, *args: Any, **kwargs: Any
    ) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
        return load(self._context, load_dir, None if tag is None else str(tag), options_of(*args, **kwargs))

    def state_dict(self) -> dict[str, Any]:
        """This rank's optimizer state, without a copy. Any rank may call it alone."""
        return rank_state.state_dict(self._context)

    def load_state_dict(
        self, state_dict: Any, load_optimizer_states: bool = True, load_from_fp32_weights: bool = False
    ) -> None:
        """As in PyTorch, it takes this rank's state and leaves the weights alone.

        It also takes a list with each rank's state, as DeepSpeed's does, which at stage 3 sets the weights too.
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


def save_options_of(
    engine: compat.Engine,
    save_dir: StrPath,
    tag: object = None,
    client_state: dict[Any, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> SaveOptions:
    """From the arguments of ``save_checkpoint``."""
    tag = f"global_step{engine.global_steps}" if tag is None else tag
    return SaveOptions(save_dir, str(tag), client_state, save_latest, exclude_frozen_parameters)


def options_of(
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    custom_load_fn: Callable[..., object] | None = None,
) -> LoadOptions:
    """From the arguments of ``load_checkpoint`` that follow the tag."""
    return LoadOptions(
        strict=bool(load_module_strict),
        optimizer=bool(load_optimizer_states) and not load_module_only,
        scheduler=bool(load_lr_scheduler_states) and not load_module_only,
        progress=not load_module_only,
        custom_load_fn=custom_load_fn,
    )
