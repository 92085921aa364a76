"""The line that says what trains."""

from __future__ import annotations

import logging

from ..compat import Engine
from ..selection import Catalog, RowsByName

# With a handler of its own, because Trainer turns DeepSpeed's logger down and most scripts configure no other.
logger = logging.getLogger("deepspeed_ext")
if not logger.handlers:
    logger.addHandler(logging.StreamHandler())
    logger.handlers[0].setFormatter(logging.Formatter("[deepspeed_ext] %(message)s"))
    logger.setLevel(logger.level or logging.INFO)
    logger.propagate = False


def log_training(engine: Engine, step: int, label: str, selected: RowsByName, catalog: Catalog, note: str) -> None:
    if engine.global_rank == 0:
        logger.info("step %d: training %s (%s elements, %s)", step, label, f"{catalog.elements(selected):,}", note)
