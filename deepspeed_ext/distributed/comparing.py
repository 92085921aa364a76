"""What the ranks compare before they act together, and the message that says how they differ."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ..errors import name_some

ToCompare = Mapping[str, str]
"""What must be the same on every rank. Each key, such as a parameter's name, maps to what is to happen to it."""


def digest(value: object) -> str:
    """A short hash, to compare something that is too long to show in a message."""
    return hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=7).hexdigest()


def differences(by_rank: Sequence[ToCompare]) -> str:
    subjects: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for subject in dict.fromkeys(subject for own in by_rank for subject in own):
        values = tuple(own.get(subject, "nothing") for own in by_rank)
        if len(set(values)) > 1:
            subjects[values].append(subject)
    return name_some([f"{name_some(names)} ({who_has(values)})" for values, names in subjects.items()], limit=4)


def who_has(values: Sequence[str]) -> str:
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(rank)
    return "; ".join(f"{name_ranks(those)}: {value}" for value, those in list(ranks.items())[:4])


def name_ranks(ranks: list[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + name_some(map(str, ranks))
