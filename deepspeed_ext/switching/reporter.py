"""Tells the user what trains: in the log, in DeepSpeed's monitor and by warnings."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from rich.filesize import decimal

from ..compat import Engine
from ..distributed.shard_math import Partition
from ..logger import logger
from ..model.index import ModelIndex
from ..schedules import Phase
from ..selection import Selected, TensorInfo, by_name, describe, elements
from ..state.placement import Placement
from ..state.update_rule import UpdateRule
from .advice import Advisor
from .monitor import Monitor
from .sources import SelectionSource

# Flags may take turns at every step. After a burst of this many lines, there is one in this many steps.
_BURST = _PERIOD = 10


class Reporter:
    """Rank 0 writes a line for each switch. If lines are left out, the last switch gets its own a few steps late."""

    def __init__(self, engine: Engine, index: ModelIndex) -> None:
        self._engine, self._index = engine, index
        self.advisor = Advisor()
        self.switches, self.switch_seconds = 0, 0.0
        self._monitor = Monitor(engine)
        self._credit = _BURST * _PERIOD
        self._waiting: list[str] = []
        self._last_step: tuple[float, dict[str, float]] = (0.0, {})

    def note_placement(self, rule: UpdateRule, selected: Selected) -> None:
        """An optimizer that is not known costs memory, which the user may be able to avoid."""
        ranks = Partition.of(self._engine.seq_data_parallel_group).world_size
        if rule.placement is Placement.EVERY_RANK and ranks > 1 and self._engine.global_rank == 0:
            logger.warning(
                "each rank steps all %s trainable elements, with %d times the optimizer state of shards and %s more "
                "during a step: %s",
                *(f"{elements(selected):,}", ranks, decimal(8 * elements(selected)), rule.memory_advice),
            )

    def after_start(self, phase: Phase, seconds: float, note: str) -> None:
        self._announce(phase, note)
        self._monitor.send_selection(phase, seconds)

    def after_load(self, path: object, source: SelectionSource, active: Selected) -> None:
        """A schedule may be about to switch, and the line tells of the next step."""
        phase = Phase(describe(active, limit=3), active)
        # A function need not be defined after the last step. If there is another, its forward will raise.
        with suppress(Exception):
            phase = source.phase(self._engine.global_steps, active)
        self._announce(phase, f" after loading {path}")
        if phase.selected == active:  # otherwise the coming switch reports
            self._monitor.send_selection(phase)

    def after_switch(self, step: int, phase: Phase, seconds: float) -> None:
        self.switches += 1
        self.switch_seconds += seconds
        self._monitor.send_selection(phase, seconds)
        self._waiting.append(self._line(step, phase, f"; the switch took {seconds * 1e3:.1f} ms"))
        self._write_if_due()

    def after_step(self, active: Selected, norms: Mapping[TensorInfo, float]) -> None:
        self._last_step = self._index.catalog.share(active), by_name(norms)
        self._credit = min(self._credit + 1, _BURST * _PERIOD)
        self._write_if_due()

    def send_step_events(self) -> None:
        """Call it once the engine has counted the step's samples, so that these events line up with its own."""
        self._monitor.send_step(*self._last_step)

    def _announce(self, phase: Phase, note: str) -> None:
        self._waiting = [self._line(self._engine.global_steps, phase, note)]
        self._write()

    def _line(self, step: int, phase: Phase, note: str) -> str:
        size = f"{elements(phase.selected):,} elements, {self._index.catalog.share(phase.selected):.2%} of the model"
        return f"step {step}: training {phase.label} ({size}){note}"

    def _write_if_due(self) -> None:
        if self._waiting and self._credit >= _PERIOD:
            self._credit -= _PERIOD
            self._write()

    def _write(self) -> None:
        *skipped, line = self._waiting
        self._waiting = []
        if self._engine.global_rank == 0:
            logger.info("%s%s", line, f"; {len(skipped)} earlier switches are not shown" if skipped else "")
