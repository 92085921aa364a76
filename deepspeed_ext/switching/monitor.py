"""What goes to DeepSpeed's monitor, which writes to TensorBoard, W&B, Comet or CSV files from rank 0."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ..compat import Engine
from ..schedules import Phase
from ..selection import Catalog, RowsByName

# The monitors take a call, or open a file, for each event, and the other ranks wait for that.
_NORMS_IN_A_STEP = 100


def is_monitored(engine: Engine) -> bool:
    return engine.global_rank == 0 and engine.monitor.enabled


def send_selection(
    engine: Engine, catalog: Catalog, selected: RowsByName, phase: Phase | None, switch_seconds: float | None = None
) -> None:
    if is_monitored(engine):
        values: dict[str, float] = {"elements": catalog.elements(selected)}
        values |= {} if switch_seconds is None else {"switch_ms": switch_seconds * 1e3}
        values |= {f"block_{position}": index for position, index in enumerate(phase.indices if phase else ())}
        _send(engine, "Trainable", values)


def send_step(engine: Engine, share: float, norms: Mapping[str, float]) -> None:
    _send(engine, "Trainable", {"share": share})
    is_due = norms and engine.global_steps % math.ceil(len(norms) / _NORMS_IN_A_STEP) == 0
    if is_due and all(map(math.isfinite, norms.values())):  # a skipped step would spoil the plots' scale
        _send(engine, "GradientNorm", norms)


def _send(engine: Engine, section: str, values: Mapping[str, float]) -> None:
    engine.monitor.write_events(
        [(f"Train/{section}/{key}", value, engine.global_samples) for key, value in values.items()]
    )
