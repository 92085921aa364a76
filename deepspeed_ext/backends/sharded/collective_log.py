"""A running hash of the all-gathers and reductions that this rank has started."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from torch import nn

from ...compat import id_of


class CollectiveLog:
    """Ranks that run different modules of the same size exchange the wrong tensors, and no collective fails.

    Their logs then differ for good, which the next vote finds out at no cost.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.collectives = 0
        """How many have been started. A gradient is in the hash from when it is queued."""
        self._hash = hashlib.blake2b(digest_size=7)

    def add(self, kind: str, params: Iterable[nn.Parameter]) -> None:
        self._hash.update(f"{kind}{sorted(map(id_of, params))}".encode())

    def count_collective(self) -> None:
        self.collectives += 1

    def __str__(self) -> str:
        return self._hash.hexdigest()
