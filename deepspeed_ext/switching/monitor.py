"""What goes to DeepSpeed's monitor, which writes to TensorBoard, W&B, Comet or CSV files from rank 0."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

from ..compat import Engine
from ..schedules import Phase
from ..selection import elements

# The monitors take a call, or open a file, for each event, and the other ranks wait for that.
_NORMS_IN_A_STEP = 100


def send_selection(engine: Engine, phase: Phase, switch_seconds: float | None = None) -> None:
    if _is_monitored(engine):
        values: dict[str, float] = {"elements": elements(phase.selected)}
        values |= {} if switch_seconds is None else {"switch_ms": switch_seconds * 1e3}
        values |= {f"block_{position}": index for position, index in enumerate(phase.indices)}
        _send(engine, "Trainable", values)


class StepEvents:
    """Where many tensors train, they take turns. Sending them every few steps could miss a schedule's block forever."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._turns = itertools.count()  # the engine's step count goes back at a load
        self._last_sent: dict[str, int] = {}

    def send(self, share: float, norms: Mapping[str, float]) -> None:
        if not _is_monitored(self._engine):
            return
        _send(self._engine, "Trainable", {"share": share})
        if norms and all(map(math.isfinite, norms.values())):  # a skipped step would spoil the plots' scale
            due = sorted(norms, key=lambda name: self._last_sent.get(name, -1))[:_NORMS_IN_A_STEP]
            self._last_sent |= dict.fromkeys(due, next(self._turns))
            _send(self._engine, "GradientNorm", {name: norms[name] for name in due})


def _is_monitored(engine: Engine) -> bool:
    return engine.global_rank == 0 and engine.monitor.enabled


def _send(engine: Engine, section: str, values: Mapping[str, float]) -> None:
    engine.monitor.write_events(
        [(f"Train/{section}/{key}", value, engine.global_samples) for key, value in values.items()]
    )
