"""Our own selection syntax."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import SelectionError
from .catalog import Catalog, TensorInfo
from .indexing import parse_indices, rows_from
from .rows import NO_ROWS, Rows, RowsByName

Selection = str | Iterable[str] | Mapping[str, Any]

# Far above any real use; they keep a mistake, such as a data file given as a selection, from running for hours.
MAX_PATTERNS = 100_000
MAX_NAME_LENGTH = 1_000
MAX_PATTERN_LENGTH = 10_000_000


def resolve(selection: Selection, catalog: Catalog) -> RowsByName:
    """Apply the patterns in order. Raises ``SelectionError`` naming the first that is wrong."""
    selected: RowsByName = {}
    for pattern, rows in _entries(selection):
        try:
            removes, name, rows = _split(pattern, rows)
            if rows is not None and catalog.names_a_list(name):
                raise SelectionError(
                    f"brackets pick rows of tensors, not members of a list. Write '{name}.3' for a member, "
                    f"or '{name}.*' with brackets for rows of every tensor in it"
                )
            for tensor in _match(name, catalog):
                before, picked = selected.get(tensor.name, NO_ROWS), pick_rows(tensor, rows)
                selected[tensor.name] = before - picked if removes else before | picked
        except SelectionError as error:
            raise SelectionError(f"pattern {shorten(pattern)}: {error}") from None
    return catalog.ordered({name: rows for name, rows in selected.items() if rows})


def pattern_list(patterns: object) -> list[str]:
    """Check a list of patterns; a lone string counts as a list of one."""
    if isinstance(patterns, str):
        patterns = [patterns]
    if not isinstance(patterns, Iterable) or isinstance(patterns, bytes):
        raise SelectionError(f"a selection is a list of name patterns, not {type(patterns).__name__}")
    listed = []
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise SelectionError(f"a pattern is a string such as 'model.layers.3', not {type(pattern).__name__}")
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise SelectionError(f"pattern {shorten(pattern)} is longer than {MAX_PATTERN_LENGTH:,} characters")
        listed.append(pattern)
        if len(listed) > MAX_PATTERNS:
            raise SelectionError(f"a selection holds at most {MAX_PATTERNS:,} patterns")
    return listed


def pick_rows(tensor: TensorInfo, rows: object) -> Rows:
    """The given rows of a tensor; ``None`` stands for all."""
    if rows is None:
        return tensor.all_rows
    if not tensor.shape:
        raise SelectionError(f"{tensor.name} is a scalar and has no rows")
    try:
        return rows_from(rows, tensor.shape[0])
    except SelectionError as error:
        raise SelectionError(f"for {tensor.name}, {error}") from None


def shorten(pattern: str) -> str:
    return repr(pattern if len(pattern) <= 120 else f"{pattern[:120]}...")


def _entries(selection: Selection) -> list[tuple[str, object]]:
    rows = selection if isinstance(selection, Mapping) else {}
    return [(pattern, rows.get(pattern)) for pattern in pattern_list(selection)]


def _split(pattern: str, rows: object) -> tuple[bool, str, object]:
    """Whether the pattern takes away, its name part, and its rows."""
    text = pattern.strip()
    name, bracket, rest = text.removeprefix("!").partition("[")
    name = name.strip()
    if not name:
        raise SelectionError("it names nothing; '*' selects every parameter")
    if len(name) > MAX_NAME_LENGTH:
        raise SelectionError(f"its name is longer than {MAX_NAME_LENGTH:,} characters")
    if bracket:
        if not rest.endswith("]") or "[" in rest:
            raise SelectionError("rows go in one pair of brackets at the end; a layer is written as in 'layers.3.mlp'")
        if rows is not None:
            raise SelectionError("its rows are given twice, in brackets and as its value")
        rows = parse_indices(rest[:-1])
    return text.startswith("!"), name, None if rows is True else rows


def _match(name: str, catalog: Catalog) -> list[TensorInfo]:
    found = catalog.match(name)
    if not found:
        near = catalog.near(name)
        hint = f"did you mean {' or '.join(map(repr, near))}?" if near else "names are those of named_parameters()"
        raise SelectionError(f"it matches no parameter; {hint}")
    trainable = [tensor for tensor in found if tensor.can_train]
    if not trainable:
        raise SelectionError(
            f"it matches only empty, integer or quantized tensors, such as {found[0].name}, which cannot train"
        )
    return trainable
