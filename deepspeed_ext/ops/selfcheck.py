"""Compares the registered kernels with the reference, on the device that is about to rely on them."""

import itertools

import torch

from deepspeed_ext.ops import library, reference
from deepspeed_ext.ops.table import RunTable

_HOST = torch.device("cpu")
_SIZE = 60_000
_SPECIAL = [float("nan"), float("inf"), -float("inf"), -0.0, 65520.0, 2.0**-25, 1 + 2.0**-8, 1 + 2.0**-11, 1e-40]


def first_difference(device: torch.device) -> str | None:
    """Names the first kernel whose result differs from the reference's, or returns None."""
    # The runs cover every alignment and every length near the vector width. One run and one gap span several blocks.
    table = RunTable([*((41 * i, 1 + i % 37) for i in range(100)), (4201, 30_001)])
    totals, host_totals = table.totals(device), table.totals(_HOST)
    # A private generator and explicit dtypes and devices keep the caller's random state and defaults out of the check.
    values = torch.randn(_SIZE, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device=_HOST)
    for index, special in enumerate(_SPECIAL):
        values[index::101] = special

    dtypes = library.COMPILED_DTYPES
    for buffer_dtype in dtypes:
        expected = values.to(buffer_dtype, copy=True)
        actual = expected.to(device, copy=True)
        reference.mask(expected[1:], host_totals)
        library.mask(actual[1:], totals)
        if not same_bits(actual.cpu(), expected):
            return f"mask of {buffer_dtype}"

    for name, from_dtype, to_dtype in itertools.product(("gather", "scatter"), dtypes, dtypes):
        from_size, to_size = (_SIZE, table.numel) if name == "gather" else (table.numel, _SIZE)
        source = values[:from_size].to(from_dtype)
        expected = torch.full((to_size + 2,), 7.0, dtype=to_dtype, device=_HOST)
        actual = expected.to(device, copy=True)
        getattr(reference, name)(source, host_totals, expected[1:-1])
        getattr(library, name)(source.to(device), totals, actual[1:-1])
        if not same_bits(actual.cpu(), expected):
            return f"{name} from {from_dtype} to {to_dtype}"
    return None


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Compares bit for bit, except for the payload of a NaN, on which torch's own conversions disagree."""
    return bool((((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())).all())
