"""Resolves axolotl's ``unfrozen_parameters``, given as a list, or in a file of axolotl, Spectrum or ESFT."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import ConfigError, SelectionError, name_some, warn
from ..messages import quote
from .catalog import Catalog, Selected, TensorInfo, describe
from .edits import Edits
from .esft import ExpertFile, read_expert_file
from .experts import pattern_for_name_on_disk
from .patterns import MAX_NAME_LENGTH, pattern_list, pick_parts
from .timed_regex import TimeLimit, matching_names
from .yaml_file import read_yaml

KEY = "unfrozen_parameters"

_RANGE = re.compile(r"\[([0-9]*)(:[0-9]*)?\]$")
# These brackets are meant as rows, but axolotl would read them as a character class and select something else.
# A plain class of digits such as [0-3] is left alone: that is how people pick layers.
_MISREAD_RANGE = re.compile(r"\[(?:\s*-[0-9]+\s*|[-0-9.,\s]*:[-0-9:,\s]*)\]\$?$")
# What stands for a layer's number.
_WILDCARD = re.compile(r"(?:\[[^]]*\]|\\d)[+*]?|\.\+|(?<=\.)\*")
_HINTED = 3


def resolve_axolotl(source: str | list[str], catalog: Catalog) -> Selected:
    """Selects what axolotl would. A string is the path of a file, or else a single pattern."""
    whole: Selected = {}
    edits = Edits()
    unmatched = []
    for pattern, matched in axolotl_matches(source, catalog):
        if not matched:
            unmatched.append(pattern)
        elif _split(pattern)[1] is None:
            whole |= matched
        else:
            for tensor, part in matched.items():
                edits.record(tensor, part)
    ranges = edits.result()
    if not whole and not ranges:
        raise SelectionError(
            f"{KEY} selects no parameter; its patterns are: {_with_hints(unmatched, catalog) or 'none'}"
        )
    selected = catalog.ordered(whole | ranges)  # a range restricts a tensor even if another pattern matches it whole
    if unmatched:
        warn(
            f"these patterns in {KEY} match no parameter and are ignored, as in axolotl: "
            f"{_with_hints(unmatched, catalog)}. That leaves {catalog.share(selected):.2%} of the model training: "
            f"{describe(selected)}"
        )
    return selected


def _with_hints(patterns: list[str], catalog: Catalog) -> str:
    """Lists patterns that matched nothing, the first few with near names. transformers often renames modules."""

    def hinted(pattern: str) -> str:
        near = catalog.near(_WILDCARD.sub("0", _RANGE.sub("", pattern)).strip("^$").replace("\\", "")[:200])
        return quote(pattern) + (f" (did you mean {' or '.join(map(quote, near))}?)" if near else "")

    return name_some([*map(hinted, patterns[:_HINTED]), *map(quote, patterns[_HINTED:])])


def axolotl_matches(source: str | list[str], catalog: Catalog) -> Iterator[tuple[str, Selected]]:
    """Yields each pattern with what it matches by itself."""
    if isinstance(patterns := read_source(source), ExpertFile):
        for label, selected in patterns.matches(catalog):
            yield label, {tensor: part for tensor, part in selected.items() if tensor.can_train}
        return
    # An alias of one tensor may be another's name.
    tensors: dict[str, list[TensorInfo]] = {}
    for name, tensor in catalog.spellings():
        if tensor.can_train:
            tensors.setdefault(name, []).append(tensor)
    limit = TimeLimit()
    for pattern in patterns:
        try:
            expression, rows = _split(pattern)
            found = (tensor for name in matching_names(expression, tensors, limit) for tensor in tensors[name])
            matched = dict(pick_parts(found, rows))
            if not matched and (ours := pattern_for_name_on_disk(pattern, catalog)):
                raise SelectionError(
                    f"the model's experts are rows of fused tensors; select that expert with {ours!r} under the key "
                    "'trainable'"
                )
        except SelectionError as error:
            raise SelectionError(f"{KEY} pattern {quote(pattern)}: {error}") from None
        yield pattern, matched


def read_source(source: str | list[str]) -> list[str] | ExpertFile:
    is_json = isinstance(source, str) and source.lower().endswith(".json")
    return (read_expert_file(Path(os.path.expanduser(str(source)))) if is_json else None) or read_patterns(source)


def read_patterns(source: str | list[str]) -> list[str]:
    is_file = isinstance(source, str) and (source.lower().endswith((".yaml", ".yml", ".json")) or "/" in source)
    return pattern_list(_read_file(Path(os.path.expanduser(str(source)))) if is_file else source)


def _read_file(path: Path) -> object:
    """Returns the value of ``unfrozen_parameters``. The rest of an axolotl config is not validated."""
    try:
        patterns = read_yaml(path, only=KEY)
    except ConfigError as error:
        raise SelectionError(f"{KEY}: {error}") from None
    if not patterns or isinstance(patterns, dict):
        raise SelectionError(f"{path} has no list under a top-level key '{KEY}'")
    return patterns


def _split(pattern: str) -> tuple[str, int | slice | None]:
    if not pattern or len(pattern) > MAX_NAME_LENGTH:
        raise SelectionError(f"a pattern has 1 to {MAX_NAME_LENGTH:,} characters")
    rows: int | slice | None = None
    if bracket := _RANGE.search(pattern):
        pattern = pattern[: bracket.start()]
        first, rest = bracket.groups()
        if rest is None:
            rows = int(first) if first else None
        elif first or rest != ":":
            rows = slice(int(first or 0), int(rest[1:]) if rest[1:] else None)
    elif _MISREAD_RANGE.search(pattern):
        raise SelectionError(
            "axolotl would read its brackets as a regex character class, not as rows. It knows only [a:b], [:b], [a:] "
            "and [n], in digits, at the very end. For other rows use the key 'trainable'"
        )
    return re.sub(r"\.(?!\+)", r"\\.", pattern), rows
