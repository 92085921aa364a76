"""What goes to DeepSpeed's monitor, which writes to TensorBoard, W&B, Comet or CSV files from rank 0."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from ..compat import Engine

# The monitors take a call, or open a file, for each event, and the other ranks wait for that.
_NORMS_IN_A_STEP = 100


def is_monitored(engine: Engine) -> bool:
    return engine.global_rank == 0 and engine.monitor.enabled


def send_switch(engine: Engine, elements: int, seconds: float, blocks: Iterable[int]) -> None:
    values = {"elements": elements, "switch_ms": seconds * 1e3}
    _send(engine, "Trainable", values | {f"block_{position}": index for position, index in enumerate(blocks)})


def send_step(engine: Engine, share: float, norms: Mapping[str, float]) -> None:
    _send(engine, "Trainable", {"share": share})
    is_due = norms and engine.global_steps % math.ceil(len(norms) / _NORMS_IN_A_STEP) == 0
    if is_due and all(map(math.isfinite, norms.values())):  # a skipped step would spoil the plots' scale
        _send(engine, "GradientNorm", norms)


def _send(engine: Engine, section: str, values: Mapping[str, float]) -> None:
    engine.monitor.write_events(
        [(f"Train/{section}/{key}", value, engine.global_samples) for key, value in values.items()]
    )
