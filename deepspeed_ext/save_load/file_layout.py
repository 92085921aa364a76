"""Which tensors share a file.

A file can be linked only if nothing in it has changed, and a file for each tensor would be too many for a parallel
file system. What changes together is a layer, so files end where layers do. The choice depends on the model alone and
not on what trains, so a switch leaves the files of all other layers as they were.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

_LAYER = re.compile(r"(.*?\.)?\d+\.")
_MOST_FILES = 256
_LARGE_FILE = 1 << 27  # elements


def file_numbers(sizes: Mapping[str, int]) -> dict[str, int]:
    """``sizes`` are those of the shards, in the model's order."""
    # A power of two, so that a new adapter or a few new tokens rarely move it.
    enough = 1 << (sum(sizes.values()) // _MOST_FILES).bit_length()
    numbers: dict[str, int] = {}
    number, filled, previous = 0, 0, None
    for name, size in sizes.items():
        found = _LAYER.match(name)
        layer = found[0] if found else name.rpartition(".")[0]
        if filled >= _LARGE_FILE or (filled >= enough and layer != previous):
            number, filled = number + 1, 0
        numbers[name] = number
        filled, previous = filled + size, layer
    return numbers
