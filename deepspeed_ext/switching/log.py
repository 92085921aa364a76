"""The lines that say what trains."""

from __future__ import annotations

from ..compat import Engine
from ..logger import logger
from ..selection import Catalog, RowsByName

# Flags may take turns at every step. After a burst of this many lines, there is one in this many steps.
_BURST = _PERIOD = 10


class TrainingLog:
    """Writes a line for each switch on rank 0. If lines are left out, the last switch gets its own a few steps late."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._credit = _BURST * _PERIOD
        self._waiting: list[str] = []

    def announce(self, step: int, label: str, selected: RowsByName, catalog: Catalog, note: str = "") -> None:
        """For the start and for a load, whose line is never left out."""
        self._waiting = [_line(step, label, selected, catalog, note)]
        self._write()

    def switch(self, step: int, label: str, selected: RowsByName, catalog: Catalog, seconds: float) -> None:
        self._waiting.append(_line(step, label, selected, catalog, f"; the switch took {seconds * 1e3:.1f} ms"))
        self._write_if_due()

    def after_step(self) -> None:
        self._credit = min(self._credit + 1, _BURST * _PERIOD)
        self._write_if_due()

    def _write_if_due(self) -> None:
        if self._waiting and self._credit >= _PERIOD:
            self._credit -= _PERIOD
            self._write()

    def _write(self) -> None:
        *skipped, line = self._waiting
        self._waiting = []
        if self._engine.global_rank == 0:
            logger.info("%s%s", line, f"; {len(skipped)} earlier switches are not shown" if skipped else "")


def _line(step: int, label: str, selected: RowsByName, catalog: Catalog, note: str) -> str:
    size = f"{catalog.elements(selected):,} elements, {catalog.share(selected):.2%} of the model"
    return f"step {step}: training {label} ({size}){note}"
