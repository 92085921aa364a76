"""Changes an attribute of one of DeepSpeed's objects for the length of a block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def rebound(owner: Any, name: str, value: object) -> Iterator[None]:
    """Give a module or an instance another attribute inside the block."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
