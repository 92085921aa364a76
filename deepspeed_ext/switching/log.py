"""The line that says what trains."""

from __future__ import annotations

from ..compat import Engine
from ..logger import logger
from ..selection import Catalog, RowsByName


def log_training(engine: Engine, step: int, label: str, selected: RowsByName, catalog: Catalog, note: str) -> None:
    if engine.global_rank == 0:
        logger.info("step %d: training %s (%s elements, %s)", step, label, f"{catalog.elements(selected):,}", note)
