"""Whether an engine may go on training."""

from __future__ import annotations

from ..errors import DeepSpeedExtError


class Condition:
    """Records why training cannot go on. It is checked inside agreements, so one rank's reason stops them all."""

    def __init__(self) -> None:
        self.stopped = False
        self.damage: str | None = None
        """What left the weights or the optimizer's state half changed. A load repairs it."""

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
