"""Decides which files of earlier saves a new save keeps.

A save writes the changed arrays to new files, and keeps the old files that hold the rest. Left alone, the old files
would grow in number and hold ever more outdated arrays. So now and then a save writes the arrays that are still in use
to one new file, and drops their old files.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

MOST_FILES = 15
"""The limit on the data files in a rank's folder. With the index that makes 16."""


class Use(NamedTuple):
    """The bytes of all arrays in a file, and of those that the new checkpoint needs."""

    total: int
    needed: int


def files_to_keep(files: Mapping[K, Use], new_bytes: int, room: int) -> list[K]:
    """Chooses at most ``room`` files, counting one for ``new_bytes`` and the needed arrays of the dropped files."""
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
