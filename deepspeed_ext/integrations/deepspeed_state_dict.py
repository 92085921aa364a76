"""Makes the engine's state dicts include what trained earlier and is frozen now."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from .. import compat
from ..model.adapters import adapter_names
from ..model.requires_grad import set_flag
from ..training.interruption import in_step_with_other_ranks
from ..training.job import TrainingJob, job_of


def consolidated_state_dict(original: Callable, engine: compat.Engine, exclude_frozen_parameters: bool = False) -> Any:
    """Trainer saves PEFT models through it."""
    job = job_of(engine.optimizer)
    if job is None:
        return original(engine, exclude_frozen_parameters)
    with in_step_with_other_ranks(job, "gathering the model"):
        job.switcher.follow_model()
    with _flagging_what_has_trained(job) if exclude_frozen_parameters else nullcontext():
        return original(engine, exclude_frozen_parameters)


def module_state_dict(
    original: Callable,
    engine: compat.Engine,
    destination: Any = None,
    prefix: str = "",
    keep_vars: bool = False,
    exclude_frozen_parameters: bool = False,
) -> Any:
    """``save_16bit_model`` goes through it below stage 3."""
    job = job_of(engine.optimizer)
    with _flagging_what_has_trained(job) if job and exclude_frozen_parameters else nullcontext():
        return original(engine, destination, prefix, keep_vars, exclude_frozen_parameters)


@contextmanager
def _flagging_what_has_trained(job: TrainingJob) -> Iterator[None]:
    """DeepSpeed excludes frozen parameters by their flags, and would leave out what trained earlier."""
    model = job.engine.module
    kept = {tensor.param for tensor in job.index.non_base}
    kept.update(map(model.get_parameter, adapter_names(model)))
    hidden = [param for param in kept if not param.requires_grad and param.is_floating_point()]
    for param in hidden:
        set_flag(param, True)
    try:
        yield
    finally:
        for param in hidden:
            set_flag(param, False)
