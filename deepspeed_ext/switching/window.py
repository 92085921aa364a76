"""The accumulation window: the time from the optimizer's first gradient to its ``step()``."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from ..errors import SwitchError


class Window:
    """Records what has happened since the last optimizer step. It is open on all ranks or on none.

    The backend records gradients as they arrive. ``step()`` and ``zero_grad()`` close the window. The rules for flags
    that change inside a window are in ``auto_refresh.py``.
    """

    def __init__(self) -> None:
        self.received: set[nn.Parameter] = set()
        """The parameters that have got a gradient."""
        self.unreduced = False
        """Whether the ranks may hold gradients of their own, which ``received`` does not count yet."""
        self.forward_seen = False
        """Whether a forward has run, so that a graph may be waiting for its backward."""
        self.discard_on_demand: Callable[[], None] | None = None
        """Set by a ``zero_grad()`` that takes effect only if something needs the window closed."""

    @property
    def is_open(self) -> bool:
        return bool(self.received) or self.unreduced

    def close(self) -> None:
        self.received, self.unreduced, self.forward_seen = set(), False, False
        self.discard_on_demand = None

    def require_closed(self, action: str) -> None:
        if self.discard_on_demand:
            self.discard_on_demand()
        if self.is_open:
            raise SwitchError(
                f"cannot {action} in the middle of an accumulation window: gradients are waiting for step(). "
                "Do it after the step, or discard them first with engine.optimizer.zero_grad()"
            )
