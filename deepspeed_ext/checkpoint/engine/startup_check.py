"""Refuses at ``initialize`` a job whose state a checkpoint could not hold, so that its first save does not fail."""

from __future__ import annotations

from collections.abc import Callable

from ... import compat
from ...errors import CheckpointError, DeepSpeedExtError, UnsupportedError
from ...training.live_engines import retire
from ..format.buffers import plain_other_state
from ..format.dtypes import STORABLE
from ..format.values import Encoder
from . import engine_state
from .context import CheckpointContext


def check_once_scheduler_exists(context: CheckpointContext) -> None:
    """DeepSpeed builds the scheduler after the optimizer, so the check follows that step of its constructor."""
    engine = context.job.engine

    def check() -> None:
        try:
            with context.vote("initialize"):
                _check(context)
        except DeepSpeedExtError:
            retire(engine)
            raise

    compat.after_scheduler_is_built(engine, check)


def _check(context: CheckpointContext) -> None:
    job, model = context.job, context.job.engine.module
    for shard in job.state.shards.values():
        if shard.weights.dtype not in STORABLE:
            raise UnsupportedError(f"{shard.name} has the dtype {shard.weights.dtype}, which a checkpoint cannot hold")
    _try_to_save("the model's state_dict()", lambda: plain_other_state(model))
    _try_to_save("the engine's state", lambda: engine_state.capture(job))


def _try_to_save(where: str, capture: Callable[[], object]) -> None:
    try:
        Encoder("trial").encode(capture(), where)
    except CheckpointError as error:
        raise UnsupportedError(
            f"a checkpoint could not hold this job's state: {error}. Keep that state in plain data or an ordinary "
            "object, or leave it out of the state_dict"
        ) from error
    except Exception:  # some state_dict methods work only once training has begun
        return
