"""The dtypes that a checkpoint can hold, and conversion between them."""

from __future__ import annotations

import functools

import torch

from ...errors import CheckpointError

STORABLE = (
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.complex64,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint64,
    torch.uint32,
    torch.uint16,
    torch.uint8,
    torch.bool,
)

FLOAT_NAMES = {
    "fp32": torch.float32,
    "float32": torch.float32,
    "fp16": torch.float16,
    "float16": torch.float16,
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
}
"""The dtype names that a user may give."""


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_BY_NAME = {dtype_name(dtype): dtype for dtype in STORABLE}


def parse_dtype(value: object) -> torch.dtype:
    name = dtype_name(value) if isinstance(value, torch.dtype) else value
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ValueError(f"a checkpoint cannot hold the dtype {value!r:.80}")
    return _BY_NAME[name]


def requested_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    resolved = FLOAT_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if resolved is None or (isinstance(resolved, torch.dtype) and resolved.is_floating_point):
        return resolved
    raise CheckpointError(f"dtype is a floating-point torch.dtype or one of {', '.join(FLOAT_NAMES)}, not {dtype!r}")


def convert(values: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Returns ``values.to(dtype)``, but raises if a finite value would become infinite."""
    converted = values.to(dtype)
    narrower = (
        values.is_floating_point()
        and dtype in FLOAT_NAMES.values()
        and torch.finfo(dtype).max < torch.finfo(values.dtype).max
    )
    if narrower and (infinite := converted.isinf()).any() and (lost := infinite & values.isfinite()).any():
        raise CheckpointError(f"{name} holds the value {values[lost][0].item():g}, which overflows {dtype_name(dtype)}")
    return converted


def as_bytes(flat: torch.Tensor) -> memoryview:
    """Returns the memory of a contiguous host tensor without copying it."""
    return flat.view(torch.uint8).numpy().data
