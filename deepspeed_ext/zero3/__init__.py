"""The optimizer subclass and the engine hooks. Internal; the only place that touches DeepSpeed's private names.

Note [Vocabulary]
    shard   This rank's flat part of one parameter. It never moves, so a switch sends no parameter data.
    run     An (offset, length) stretch of a shard. A whole tensor is one run; padding is in none.
    slot    A trainable tensor's gradient shard, in a flat buffer. Stock's reduce path sees only slots.
    piece   Some rows of one shard, packed into a cohort's master.
    cohort  Pieces that joined together, in one param group. They share a master, moments and one step count, which
            keeps Adam's bias correction right. Every rank has the same cohorts, though one may be empty on a rank.
    window  The time from this optimizer's first gradient to its ``step()``.
"""

import logging
import sys


def _import_deepspeed() -> None:
    """On a machine with no GPU its import logs a line to stdout, which would spoil the command line's JSON."""

    def to_stderr(record: logging.LogRecord) -> bool:
        print(f"[DeepSpeed] {record.getMessage()}", file=sys.stderr)
        return False

    logger = logging.getLogger("DeepSpeed")
    logger.addFilter(to_stderr)
    try:
        import deepspeed  # noqa: F401
    finally:
        logger.removeFilter(to_stderr)


_import_deepspeed()
