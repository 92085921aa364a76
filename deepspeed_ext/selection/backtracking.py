"""How long a regular expression may take on a name. ``re`` has no time limit, so this is judged beforehand."""

from __future__ import annotations

import importlib
import itertools
import math
import sys
from typing import Any

# The standard library's parser has no public name.
_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

MAX_WAYS = 1e8

# Places where a repeat may end: anywhere in a name, or within a number or a run of one character.
_WIDE, _NARROW = 40, 3
_WORDS = [list(_parser.parse(regex)) for regex in (r"\w", r"\d", "[0-9]", "[^.]")]


def count_ways(regex: str) -> float:
    """An estimate of the ways that matching tries at worst before it fails. Infinite if they grow exponentially."""
    return _ways(_parser.parse(regex))


def _ways(sequence: Any) -> float:
    items = [(operator.name, argument) for operator, argument in sequence or ()]
    pairs = itertools.zip_longest(items, items[1:])
    return math.prod((_ways_of(*item) for item, after in pairs if not _ends_at_a_dot(item, after)), start=1.0)


def _ends_at_a_dot(item: Any, after: Any) -> bool:
    """A repeat of word characters has only one place to end if a dot must follow it."""
    operator, argument = item
    return operator.endswith("_REPEAT") and after == ("LITERAL", ord(".")) and list(argument[2]) in _WORDS


def _ways_of(operator: str, argument: Any) -> float:
    if operator == "BRANCH":
        return sum(map(_ways, argument[1]))
    if operator == "GROUPREF_EXISTS":
        return sum(map(_ways, argument[1:]))
    if operator in ("SUBPATTERN", "ASSERT", "ASSERT_NOT"):
        return _ways(argument[-1])
    if operator == "ATOMIC_GROUP":
        return _ways(argument)
    if not operator.endswith("_REPEAT"):
        return 1
    least, most, body = argument
    inner = _ways(body)
    if most <= 1:
        return inner + most - least
    if inner > 1 or body.getwidth()[0] == 0:
        return math.inf
    return min(most - least + 1, _NARROW if _is_narrow(body) else _WIDE)


def _is_narrow(items: Any) -> bool:
    """Whether it matches nothing but digits and listed characters."""
    return all(
        operator.name == "LITERAL"
        or (operator.name == "IN" and len(argument) <= 10 and _is_narrow(argument))
        or (operator.name == "RANGE" and ord("0") <= argument[0] <= argument[1] <= ord("9"))
        or (operator.name == "CATEGORY" and argument.name == "CATEGORY_DIGIT")
        for operator, argument in items
    )
