"""Compares the registered kernels with the reference, on the device that is about to rely on them."""

import itertools
from typing import Any, NamedTuple

import torch

from deepspeed_ext.ops import library, reference
from deepspeed_ext.ops.strided import Period
from deepspeed_ext.ops.table import RunTable

_HOST = torch.device("cpu")
_SIZE = 60_000
_SPECIAL = [float("nan"), float("inf"), -float("inf"), -0.0, 65520.0, 2.0**-25, 1 + 2.0**-8, 1 + 2.0**-11, 1e-40]


class _Check(NamedTuple):
    """One table, as the arguments that the ops take for it."""

    suffix: str
    for_mask: tuple[Any, ...]
    for_copies: tuple[Any, ...]
    numel: int


def first_difference(device: torch.device) -> str | None:
    """Names the first kernel whose result differs from the reference's, or returns None."""
    # The runs cover every alignment and every length near the vector width. One run and one gap span several blocks.
    table = RunTable([*((41 * i, 1 + i % 37) for i in range(100)), (4201, 30_001)])
    checks = [_Check("", (table.totals(_HOST),), (table.totals(_HOST),), table.numel)]
    # Single columns and wider units, which begin and end inside a period.
    for period in (Period([0, 3, 4, 9, *range(11, 90, 2), 96], 97), Period([1, 2, 6], 7, width=19)):
        sizes = (period.units, period.width, 5)
        entries, flags = period.entries(_HOST), period.entries(_HOST, as_flags=True)
        checks.append(_Check("_strided", (flags, *sizes), (entries, *sizes), 20_001))
    return next(filter(None, (_difference(check, device) for check in checks)), None)


def _difference(check: _Check, device: torch.device) -> str | None:
    def run(
        name: str, before: list[torch.Tensor], table: tuple[Any, ...], after: list[torch.Tensor], *key: int
    ) -> None:
        on_device = (table[0].to(device), *table[1:])
        getattr(reference, name + check.suffix)(*before[:1], *table, *after[:1], *key)
        getattr(library, name + check.suffix)(*before[1:], *on_device, *after[1:], *key)

    # A private generator and explicit dtypes and devices keep the caller's random state and defaults out of the check.
    values = torch.randn(_SIZE, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device=_HOST)
    for index, special in enumerate(_SPECIAL):
        values[index::101] = special

    dtypes = library.COMPILED_DTYPES
    for buffer_dtype in dtypes:
        expected = values.to(buffer_dtype, copy=True)
        actual = expected.to(device, copy=True)
        run("mask", [expected[1:], actual[1:]], check.for_mask, [])
        if not same_bits(actual.cpu(), expected):
            return f"mask{check.suffix} of {buffer_dtype}"

    copies = itertools.product(("gather", "scatter"), dtypes, dtypes)
    for name, from_dtype, to_dtype in [*copies, *(("round", torch.float32, narrow) for narrow in dtypes[1:])]:
        from_size, to_size = (_SIZE, check.numel) if name == "gather" else (check.numel, _SIZE)
        source = values[:from_size].to(from_dtype)
        expected = torch.full((to_size + 2,), 7.0, dtype=to_dtype, device=_HOST)
        actual = expected.to(device, copy=True)
        key = [-(3**39)] if name == "round" else []
        run(name, [source, source.to(device)], check.for_copies, [expected[1:-1], actual[1:-1]], *key)
        if not same_bits(actual.cpu(), expected):
            return f"{name}{check.suffix} from {from_dtype} to {to_dtype}"
    return None


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Compares bit for bit, except for the payload of a NaN, on which torch's own conversions disagree."""
    return bool((((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())).all())
