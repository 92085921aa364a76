"""The two ways in which we change another library's names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_WRAPPED = "_deepspeed_ext_wrapped"


def wrap(owner: Any, name: str, replacement: Callable) -> None:
    """Replace a function by one that gets the original as its first argument."""
    stock = getattr(owner, name)
    if getattr(stock, _WRAPPED, False):
        return

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    setattr(wrapper, _WRAPPED, True)
    setattr(owner, name, wrapper)


@contextmanager
def rebound(owner: Any, name: str, value: object) -> Iterator[None]:
    """Give a module or an instance another attribute for a while."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
