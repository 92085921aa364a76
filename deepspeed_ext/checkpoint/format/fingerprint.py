"""Computes a fingerprint of a tensor's bits as the sum of its shards' fingerprints, however it is sharded.

Each word is multiplied by an odd pseudo-random number that depends on its position, modulo 2**64. A change to one
word is always detected. An accidental change to several is detected with a probability of at least 1 - 2**-32.
"""

from __future__ import annotations

import numpy as np
import torch

from ...selection import Part

MODULUS = 1 << 64

_LINE = 4096
# The chunk sizes bound the temporary int64 copy. On the host it stays in cache.
_CHUNK_HOST = 1 << 17
_CHUNK_DEVICE = 1 << 22
# No word is wider than 32 bits: the top bits of two 64-bit words would cancel.
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def partial_fingerprint(flat: torch.Tensor, start: int, dtype: torch.dtype) -> int:
    """Returns the partial sum for the elements that begin at the flat position ``start``, converted to ``dtype``."""
    if not flat.numel():
        return 0
    word = _WORDS[dtype.itemsize]
    ratio = dtype.itemsize // word.itemsize
    first_line, end_line = start * ratio // _LINE, -(-(start + len(flat)) * ratio // _LINE)
    by_column = _multipliers(0, _LINE, parity=0).to(flat.device)
    by_line = _multipliers(first_line, end_line, parity=1).to(flat.device)
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    chunk = _CHUNK_HOST if flat.device.type == "cpu" else _CHUNK_DEVICE
    for offset in range(0, len(flat), chunk):
        words = flat[offset : offset + chunk].to(dtype).contiguous().view(word)
        line, column = divmod((start + offset) * ratio - first_line * _LINE, _LINE)
        padding = (column, -(column + len(words)) % _LINE)
        lines = torch.nn.functional.pad(words, padding).view(-1, _LINE).long().mul_(by_column).sum(1)
        total += lines.mul_(by_line[line : line + len(lines)]).sum()
    return int(total) % MODULUS


def fingerprint_text(total: int) -> str:
    return f"{total % MODULUS:016x}"


def fingerprint_of(whole: torch.Tensor, dtype: torch.dtype, without: Part | None = None) -> str:
    """The elements of ``without`` count as zeros."""
    whole = whole.detach()
    if without:
        whole = whole.index_fill(without.dim, torch.from_numpy(without.listed()).to(whole.device), 0)
    return fingerprint_text(partial_fingerprint(whole.reshape(-1), 0, dtype))


def _multipliers(start: int, stop: int, parity: int) -> torch.Tensor:
    """Returns every second output of SplitMix64 with seed 0, with the lowest bit set."""
    draws = np.arange(2 * start + parity + 1, 2 * stop + 1, 2, dtype=np.uint64)
    mixed = draws * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy(((mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)).view(np.int64))
