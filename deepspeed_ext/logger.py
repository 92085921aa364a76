"""The package's logger. It is set up by ``import deepspeed_ext``, so that a script may then change it."""

from __future__ import annotations

import logging

# With a handler of its own, because Trainer turns DeepSpeed's logger down and most scripts configure no other.
logger = logging.getLogger("deepspeed_ext")
if not logger.handlers:
    logger.addHandler(logging.StreamHandler())
    logger.handlers[0].setFormatter(logging.Formatter("[deepspeed_ext] %(message)s"))
    logger.setLevel(logger.level or logging.INFO)
    logger.propagate = False
