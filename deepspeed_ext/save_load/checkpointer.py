"""The checkpoint methods of an engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from ..checkpoint.directory import StrPath
from ..errors import UnsupportedError
from ..switching.job import TrainingJob
from .context import CheckpointContext
from .load import load
from .save import save
from .snapshot import SaveOptions
from .weights import LoadOptions


class Checkpointer:
    """``engine.save_checkpoint`` and ``engine.load_checkpoint``, with DeepSpeed's arguments and return values.

    Call them on every rank. They raise the same error on every rank, or on none.
    """

    def __init__(self, job: TrainingJob) -> None:
        """The frozen weights as they are now count as the base model."""
        self._context = CheckpointContext(job)

    def save(
        self,
        save_dir: StrPath,
        tag: object = None,
        client_state: dict[Any, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        tag = f"global_step{self._context.job.engine.global_steps}" if tag is None else tag
        save(self._context, SaveOptions(save_dir, str(tag), client_state, save_latest, exclude_frozen_parameters))
        return True

    def load(
        self, load_dir: StrPath, tag: object = None, *args: Any, **kwargs: Any
    ) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
        return load(self._context, load_dir, None if tag is None else str(tag), options_of(*args, **kwargs))

    def state_dict(self) -> dict[str, Any]:
        """Only a marker, for frameworks such as Lightning that call this and then save through the engine."""
        return {"deepspeed_ext": "this holds no state; engine.save_checkpoint saves it"}

    def load_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "this optimizer's state has no fixed positions, so its state_dict() holds none of it; use "
            "engine.save_checkpoint and engine.load_checkpoint"
        )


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
