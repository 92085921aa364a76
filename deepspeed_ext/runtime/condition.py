"""Whether an engine may go on training."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import DeepSpeedExtError


class Condition:
    """Owns the reason why training cannot go on. It is checked inside votes, so one rank's reason stops all ranks."""

    def __init__(self) -> None:
        self.stopped = False
        self.damage: str | None = None
        """What left the weights or the optimizer's state half changed. A load repairs it."""

    def stop(self) -> None:
        self.stopped = True

    def mark_damaged(self, cause: str) -> None:
        self.damage = cause

    @contextmanager
    def damaged_until_done(self, cause: str) -> Iterator[None]:
        """Goes around a change that cannot be undone. If the block completes, the engine is sound."""
        self.damage = cause
        yield
        self.damage = None

    def require_running(self) -> None:
        if self.stopped:
            raise DeepSpeedExtError("this engine has been destroyed, or another has taken over its model")

    def require_sound(self) -> None:
        self.require_running()
        if self.damage:
            raise DeepSpeedExtError(
                f"{self.damage}, so the weights and the optimizer's state may be half changed. Load a checkpoint "
                "before you train on, switch or save"
            )
