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


class Monitor:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._turns = itertools.count()  # the engine's step count goes back at a load
        self._last_sent: dict[str, int] = {}

    def send_selection(self, phase: Phase, switch_seconds: float | None = None) -> None:
        values: dict[str, float] = {"elements": elements(phase.selected)}
        values |= {} if switch_seconds is None else {"switch_ms": switch_seconds * 1e3}
        self._send("Trainable", values | {f"block_{position}": index for position, index in enumerate(phase.indices)})

    def send_step(self, share: float, norms: Mapping[str, float]) -> None:
        """If many tensors train, their norms take turns. Sending all of them now and then could always miss a block."""
        # A skipped step would spoil the plots' scale.
        if self._send("Trainable", {"share": share}) and norms and all(map(math.isfinite, norms.values())):
            due = sorted(norms, key=lambda name: self._last_sent.get(name, -1))[:_NORMS_IN_A_STEP]
            self._last_sent |= dict.fromkeys(due, next(self._turns))
            self._send("GradientNorm", {name: norms[name] for name in due})

    def _send(self, section: str, values: Mapping[str, float]) -> bool:
        """Returns whether this rank has a monitor."""
        engine = self._engine
        if is_monitored := engine.global_rank == 0 and engine.monitor.enabled:
            engine.monitor.write_events(
                [(f"Train/{section}/{key}", n, engine.global_samples) for key, n in values.items()]
            )
        return is_monitored
