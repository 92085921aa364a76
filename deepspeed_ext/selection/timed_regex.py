"""Matches names against a regular expression, with a limit on the time that it may take.

``re`` has no time-out, and the ``regex`` package has one. But axolotl uses ``re``, so that decides what is valid.
"""

from __future__ import annotations

import math
import re
import time
import warnings
from collections.abc import Collection

import regex

from ..errors import SelectionError
from ..messages import quote

# An ordinary expression needs microseconds for a name, so it never runs out, however large the model is.
MAX_SECONDS = 2.0
SECONDS_PER_NAME = 1e-3
# When ``regex`` compiles ``x{n}`` it makes n copies of x, and the time-out does not cover that.
MAX_COPIES = 100_000

_REPEAT_OF_GROUP = re.compile(r"\)(?:\+|\{(\d+))")
_COUNT = re.compile(r"(?<!\))\{(\d+)")
# These are plain characters to ``re``. To ``regex`` they may begin a POSIX class, or a fuzzy match such as ``a{e}``.
_READ_DIFFERENTLY = re.compile(r"\\N\{|\\.|(?P<literal>(?<=\[):|\{(?!\d*,?\d*\}))", re.DOTALL)


class TimeLimit:
    """The time that is left. The patterns of one list share it, so that many slow ones cannot add up to hours."""

    def __init__(self) -> None:
        self.seconds = MAX_SECONDS


def matching_names(expression: str, names: Collection[str], limit: TimeLimit | None = None) -> list[str]:
    """The names that ``re.match`` accepts. Raises ``SelectionError`` for an invalid or too slow expression."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # about nested sets, which are legal today
            original = re.compile(expression)
        if set(expression).isdisjoint("*+?{|"):
            # Such a pattern cannot backtrack. Spectrum writes thousands, and ``re`` is much faster without a clock.
            return list(filter(original.match, names))
        _check_copies(expression)
        escaped = _READ_DIFFERENTLY.sub(lambda found: f"\\{found[0]}" if found["literal"] else found[0], expression)
        timed = regex.compile(escaped, regex.VERSION0, cache_pattern=False)
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise SelectionError(f"it is not a valid regular expression: {error}") from None
    return _match_in_time(timed, names, limit or TimeLimit())


def _check_copies(expression: str) -> None:
    """Every repeated group counts as a nested one, which errs on the safe side."""
    of_groups = math.prod(int(count or 1) + 1 for count in _REPEAT_OF_GROUP.findall(expression))
    if of_groups * max([1, *map(int, _COUNT.findall(expression))]) > MAX_COPIES:
        raise SelectionError(
            f"its repeats expand to more than {MAX_COPIES:,} items. Use smaller counts or fewer repeated groups; or "
            "use the key 'trainable'"
        )


def _match_in_time(pattern: regex.Pattern[str], names: Collection[str], limit: TimeLimit) -> list[str]:
    matched, deadline = [], time.process_time() + limit.seconds
    for name in names:
        now = time.process_time()
        deadline = min(deadline + SECONDS_PER_NAME, now + MAX_SECONDS)
        try:
            if pattern.match(name, timeout=max(deadline - now, 0)):
                matched.append(name)
        except TimeoutError:
            raise SelectionError(
                f"it can match a name in too many ways, and ran out of time on {quote(name)}. Use fewer repeats such "
                "as '.+', and none around a group with a repeat or a choice in it; or use the key 'trainable'"
            ) from None
    limit.seconds = max(deadline - time.process_time(), 0)
    return matched
