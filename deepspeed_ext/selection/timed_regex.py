"""Matches names against a regular expression as ``re`` would, but with a limit on the time that it may take.

``re`` has no time-out. The ``regex`` package has one, but it reads some expressions differently: ``[[:digit:]]`` is a
POSIX class there, ``a{e}`` is a fuzzy match, and its Unicode tables are its own. So ``re`` decides whether an
expression is valid, and ``regex`` runs a translation that uses only syntax on which the two agree.
"""

from __future__ import annotations

import re
import time
import warnings
from collections.abc import Collection
from dataclasses import dataclass

import regex

from ..errors import SelectionError
from ..messages import quote

# An expression starts with MAX_SECONDS of processor time, and each name adds SECONDS_PER_NAME, up to MAX_SECONDS
# again. An ordinary expression needs microseconds for a name, so it never runs out, however large the model is.
MAX_SECONDS = 2.0
SECONDS_PER_NAME = 1e-3
# When ``regex`` compiles ``x{n}`` it makes n copies of x, and the time-out does not cover that.
MAX_EXPANDED_SIZE = 100_000

# Splits an expression that ``re`` has accepted. Global flags are ignored here, since ``re`` reports them.
_TOKEN = re.compile(
    r"""
      (?P<ignored>   \(\?\# (?:\\.|[^\\)])* \) | \(\? [a-z]+ \) )
    | (?P<reference> \\ (?![0-7]{3}) [1-9][0-9]? | \(\?P= [^)]* \) )
    | (?P<flags>     \(\? (?P<on>[a-z]*) -? (?P<off>[a-z]*) : )
    | (?P<open>      \( (?: \? (?: P<[^>]*> | \([^)]*\) | <?[=!] | > ) )? )
    | (?P<close>     \) )
    | (?P<choice>    \| )
    | (?P<repeat>    (?: [*+?] | \{ (?=[0-9,]) (?P<least>[0-9]*) (?:,(?P<most>[0-9]*))? \} ) (?P<mode>[?+]?) )
    | (?P<anchor>    [$^] | \\[AZz] )
    | (?P<boundary>  \\[bB] )
    | (?P<character> \[ \^? \]? (?:\\.|[^\\\]])* \] | \\ (?: x.. | u.{4} | U.{8} | N\{.*?\} | [0-7]{1,3} | . ) | . )
    """,
    re.VERBOSE | re.DOTALL,
)
_VERBOSE_FILLER = re.compile(r"[ \t\n\r\v\f]|#(?:\\.|[^\\\n])*", re.DOTALL)
_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}


def matching_names(expression: str, names: Collection[str]) -> list[str]:
    """Returns the names that ``re.match`` accepts. Raises ``SelectionError`` for an invalid or too slow expression."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # ``re`` warns about nested sets, which are legal today.
            original = re.compile(expression)
            if set(expression).isdisjoint("*+?{|"):
                # It cannot backtrack. Spectrum writes thousands of these, and ``re`` is much faster without a clock.
                return list(filter(original.match, names))
            translated = regex.compile(_Translator(names).translate(original), regex.VERSION0, cache_pattern=False)
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise SelectionError(f"it is not a valid regular expression: {error}") from None
    return _match_in_time(translated, names)


def _match_in_time(pattern: regex.Pattern[str], names: Collection[str]) -> list[str]:
    matched, seconds_left = [], MAX_SECONDS
    for name in names:
        seconds_left = min(seconds_left + SECONDS_PER_NAME, MAX_SECONDS)
        while seconds_left > 0:
            started = time.thread_time()
            try:
                if pattern.match(name, timeout=seconds_left):
                    matched.append(name)
                break
            except TimeoutError:
                continue  # The time-out counts all threads of the process, so this thread may have time left.
            finally:
                seconds_left -= time.thread_time() - started
        else:
            raise SelectionError(
                f"it can match a name in too many ways, and ran out of time on {quote(name)}. Use fewer repeats such "
                "as '.+', and none around a group with a repeat or a choice in it; or use the key 'trainable'"
            )
    return matched


@dataclass
class _Group:
    """A group that is still open: the flags that apply in it, and its size so far with repeats expanded."""

    flags: set[str]
    size: int = 1
    last_item_size: int = 0

    def add(self, size: int) -> None:
        self.size += size
        self.last_item_size = size


class _Translator:
    """Rewrites expressions for ``regex``. It owns the alphabet and the greatest length of the names to be matched."""

    def __init__(self, names: Collection[str]) -> None:
        self._alphabet = sorted(set("".join(names)))
        self._longest = max(map(len, names), default=0)

    def translate(self, original: re.Pattern[str]) -> str:
        groups = [_Group({letter for letter, flag in _FLAGS.items() if original.flags & flag})]
        parts, position = [], 0
        while token := _TOKEN.match(original.pattern, position):
            if "x" in groups[-1].flags and (filler := _VERBOSE_FILLER.match(original.pattern, position)):
                position = filler.end()
            else:
                parts.append(self._translate_token(token, groups))
                position = token.end()
        if groups[0].size > MAX_EXPANDED_SIZE:
            raise SelectionError(
                f"its nested repeats expand to more than {MAX_EXPANDED_SIZE:,} items. Use smaller counts or fewer "
                "levels; or use the key 'trainable'"
            )
        return "".join(parts)

    def _translate_token(self, token: re.Match[str], groups: list[_Group]) -> str:
        kind, text, group = token.lastgroup, token[0], groups[-1]
        if kind == "ignored":
            return ""
        if kind == "flags":
            turned_off = set(token["off"]) | ({"a"} if "u" in token["on"] else set())
            groups.append(_Group((group.flags | set(token["on"])) & _FLAGS.keys() - turned_off))
            return "(?:"
        if kind == "open":
            groups.append(_Group(group.flags))
        elif kind == "close":
            groups.pop()
            groups[-1].add(group.size)
        elif kind == "repeat":
            text, least = self._repeat(token)
            group.size += least * group.last_item_size
        elif kind != "choice":
            group.add(1)
            return self._item(kind, text, group.flags)
        return text

    def _repeat(self, token: re.Match[str]) -> tuple[str, int]:
        """Returns the repeat and its lower bound, which is cut down to one more than the length of any name.

        So many repetitions can only match if one of them is empty, and then any greater number of them matches too.
        """
        if token["least"] is None:
            return token[0], int(token[0].startswith("+"))
        stated = int(token["least"] or 0)
        least = min(stated, self._longest + 1)
        most = str(stated) if token["most"] is None else token["most"]
        return f"{{{least},{int(most) - stated + least if most else ''}}}{token['mode']}", least

    def _item(self, kind: str | None, text: str, flags: set[str]) -> str:
        if kind == "reference":
            return f"(?{'i' * ('i' in flags)}:{text})"
        if kind == "anchor":
            return f"(?{'m' * ('m' in flags)}:{text})"
        if kind == "boundary":
            word = self._characters(r"\w", flags & {"a"})
            boundary = f"(?<={word})(?!{word})|(?<!{word})(?={word})"
            return f"(?={boundary})" if text == r"\b" else f"(?!{boundary})"
        return self._characters(text, flags)

    def _characters(self, text: str, flags: set[str]) -> str:
        """Asks ``re`` which characters of the names a literal, a set or a class matches, and lists those."""
        matches = re.compile(text, sum(_FLAGS[letter] for letter in flags)).match
        listed = "".join(f"\\U{ord(character):08x}" for character in filter(matches, self._alphabet))
        return f"[{listed}]" if listed else "(?!)"
