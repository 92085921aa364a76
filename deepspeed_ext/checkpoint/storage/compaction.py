"""Decides which files of earlier saves a new save keeps.

A save appends what has changed as new files, and keeps the files that hold the rest. Left alone, those would grow ever
more numerous and hold ever more outdated arrays. So now and then the arrays that are still in use are written again,
together, and their old files are let go.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

MOST_FILES = 15
"""In a rank's folder. With its index that makes 16."""


class Use(NamedTuple):
    """The bytes of a file's arrays."""

    total: int
    needed: int


def files_to_keep(files: Mapping[K, Use], new_bytes: int, room: int) -> list[K]:
    """What is needed from the others joins ``new_bytes`` in one file. With that one, there are at most ``room``."""
    # A checkpoint may take twice the size of its content. The file that is dropped for that is less than half in use,
    # so writing it again costs less than the changes that have outdated it.
    kept = sorted(files, key=lambda name: files[name].needed / files[name].total, reverse=True)
    while sum(files[name].total - 2 * files[name].needed for name in kept) > 0:
        new_bytes += files[kept.pop()].needed
    if len(kept) + bool(new_bytes) <= room:
        return kept

    kept.sort(key=lambda name: files[name].needed)
    costs = list(itertools.accumulate((files[name].needed for name in kept), initial=new_bytes))
    fewest = len(kept) + 1 - room
    # Each place that is freed puts the next merge off, and makes that one free more places in turn. The exponent gave
    # the fewest bytes in simulated BAdam runs of 32 to 126 layers.
    merged = min(range(fewest, len(kept) + 1), key=lambda count: costs[count] / (count - fewest + 1) ** 1.5)
    return kept[merged:]
