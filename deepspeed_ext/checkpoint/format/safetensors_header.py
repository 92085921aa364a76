"""The header of a safetensors file, for writing one from start to end.

The library's own writer needs all tensors in memory, and sets the file's size and mode, which a bucket refuses.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import safetensors.torch
import torch


def lay_out(
    tensors: Mapping[str, tuple[torch.dtype, Sequence[int]]], metadata: dict[str, str] | None = None
) -> tuple[bytes, dict[str, int]]:
    """Takes each tensor's dtype and shape. Returns the header, and the offsets in the file in ascending order."""
    entries: dict[str, Any] = {}
    end = 0
    # Putting the widest dtypes first aligns every tensor.
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):
        start, end = end, end + math.prod(shape) * dtype.itemsize
        dtype_name, values = _in_the_format(dtype)
        stated = [*shape[:-1], *(size * values for size in shape[-1:])]
        entries[name] = {"dtype": dtype_name, "shape": stated, "data_offsets": [start, end]}
    text = json.dumps(entries | ({"__metadata__": metadata} if metadata else {}), separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}


@functools.cache
def _in_the_format(dtype: torch.dtype) -> tuple[str, int]:
    """Returns safetensors' name for a dtype, and the values in one element: two for a four-bit dtype."""
    probe = torch.zeros(dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype)
    entry = json.loads(safetensors.torch.save({"probe": probe})[8 : -dtype.itemsize])["probe"]
    return entry["dtype"], entry["shape"][0]
