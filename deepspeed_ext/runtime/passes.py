"""Which forward and backward passes are running in this process, or were cut short by an exception."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ..compat import Engine
from ..errors import DeepSpeedExtError

# Not thread-local, since on a device autograd calls the hooks from threads of its own.
_in_backward: list[Engine] = []


@contextmanager
def engine_backward(engine: Engine) -> Iterator[None]:
    """Goes around the ``backward`` of any engine, with our block or without."""
    _in_backward.append(engine)
    try:
        yield
    finally:
        _in_backward.remove(engine)


def is_in_engine_backward(engine: Engine | None = None) -> bool:
    """By default, of any engine."""
    return bool(_in_backward) if engine is None else engine in _in_backward


class Passes:
    """Knows whether this rank has left a pass half-way, so that the other ranks may be waiting for it there."""

    def __init__(self) -> None:
        self.running = False

    def begin(self) -> None:
        self.running = True

    def end(self) -> None:
        self.running = False

    @property
    def interrupted(self) -> bool:
        return self.running or _is_handling_an_error_of_a_pass()


def _is_handling_an_error_of_a_pass() -> bool:
    """This covers a script that calls submodules, which the root module's hooks do not see."""
    error = sys.exc_info()[1]
    if error is None or isinstance(error, DeepSpeedExtError):  # ours are raised on every rank, at the same point
        return False
    names = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return not {"_call_impl", "_engine_run_backward"}.isdisjoint(names)
