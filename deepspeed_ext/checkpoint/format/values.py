"""Encodes Python values such as ``client_state`` as JSON. Unlike unpickling, decoding cannot run code.

None, booleans, integers, finite floats, strings and lists are stored as they are. Any other value is an object with one
key, which names its type. Types are matched exactly, because a subclass would silently come back as its base.
"""

from __future__ import annotations

import argparse
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...compat import is_sharded
from ...errors import CheckpointError
from .array import Array
from .dtypes import as_bytes, dtype_name, parse_dtype
from .schema import MAX_DEPTH

_INLINE_SIZE = 64

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_TEXTS: dict[str, Any] = {"float": float, "complex": complex, "path": type(Path()), "device": torch.device}
_TAGS = {kind: tag for table in (_SEQUENCES, _MAPPINGS, _TEXTS) for tag, kind in table.items()}


class Encoder:
    """Turns values into JSON. It collects large tensors in ``arrays``, which the caller stores."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.arrays: list[Array] = []

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        """Returns the value as JSON data. ``where`` names the value in error messages."""
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{where:.200} cannot be saved: it contains itself, or is nested too deeply")
        tag = _TAGS.get(kind, "")
        if kind is list or tag in _SEQUENCES:
            items = [self.encode(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
            return {tag: items} if tag else items
        if tag in _MAPPINGS:
            pairs = [
                [self.encode(key, f"a key of {where}", depth + 1), self.encode(item, f"{where}[{key!r}]", depth + 1)]
                for key, item in value.items()
            ]
            return {tag: pairs}
        if tag in _TEXTS:
            return {tag: str(value)}
        if kind is argparse.Namespace:
            return {"namespace": self.encode(vars(value), where, depth + 1)}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        try:
            if kind is torch.dtype:
                return {"dtype": dtype_name(parse_dtype(value))}
            if kind in (torch.Tensor, torch.nn.Parameter):
                return {"tensor": self._tensor(value)}
            if kind is np.ndarray or isinstance(value, np.generic):
                tensor = torch.from_numpy(np.array(value, order="C"))
                return {"ndarray" if kind is np.ndarray else "numpy_scalar": self._tensor(tensor)}
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{where} cannot be saved: {error}") from None
        raise CheckpointError(
            f"{where} is a {kind.__module__}.{kind.__qualname__}, which could not be loaded without running code from "
            "the checkpoint. Save plain data instead: numbers, strings, lists, tuples, sets, dicts, tensors and arrays"
        )

    def _tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or is_sharded(tensor):
            raise ValueError("it is a sparse, nested, meta or partitioned tensor")
        described = {"dtype": dtype_name(parse_dtype(tensor.dtype)), "shape": list(tensor.shape)}
        flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)

        def fetch(start: int, stop: int) -> torch.Tensor:
            # Copy, because torch never again lets a storage be resized once NumPy has seen it.
            return flat[start:stop].clone(memory_format=torch.contiguous_format)

        if flat.nbytes <= _INLINE_SIZE:
            return {**described, "hex": as_bytes(fetch(0, len(flat)).cpu()).hex()}
        self.arrays.append(Array(f"{self._prefix}/{len(self.arrays)}", flat.dtype, len(flat), flat.device, fetch))
        return {**described, "array": self.arrays[-1].key}


def decode(encoded: Any, read_array: Callable[[str], torch.Tensor]) -> Any:
    """Returns the value, with its tensors on the host. Call it under ``schema.decoding``."""
    if isinstance(encoded, list):
        return [decode(item, read_array) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, content),) = encoded.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(_list(content), read_array))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(_list(pair), read_array) for pair in _list(content)))
    if tag in _TEXTS:
        return _TEXTS[tag](str(content))
    if tag == "namespace":
        return argparse.Namespace(**decode(content, read_array))
    if tag == "bytes":
        return bytes.fromhex(content)
    if tag == "range":
        return range(*content)
    if tag == "dtype":
        return parse_dtype(content)
    if tag not in ("tensor", "ndarray", "numpy_scalar"):
        raise ValueError(f"it holds a value of the unknown type {tag!r:.80}")
    dtype = parse_dtype(content["dtype"])
    if "array" in content:
        flat = read_array(content["array"])
        if flat.dtype != dtype:
            raise ValueError(f"{content['array']} is {dtype_name(flat.dtype)} and should be {dtype_name(dtype)}")
    elif data := bytearray.fromhex(content["hex"]):
        flat = torch.frombuffer(data, dtype=dtype).clone()
    else:
        flat = torch.empty(0, dtype=dtype, device="cpu")
    tensor = flat.view(_list(content["shape"]))
    return tensor if tag == "tensor" else tensor.numpy() if tag == "ndarray" else tensor.numpy()[()]


def _list(content: Any) -> list[Any]:
    if not isinstance(content, list):
        raise ValueError(f"it has a {type(content).__name__} where a list belongs")
    return content
