"""Parses and resolves the package's own selection syntax."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..errors import SelectionError
from ..messages import quote
from .catalog import Catalog, Selected, TensorInfo
from .edits import Edits
from .experts import pattern_for_name_on_disk
from .indexing import parse_indices, part_from
from .part import Part

Selection = str | Iterable[str] | Mapping[str, Any]

# These limits are far above real use. They keep a mistake, such as a data file for a selection, from taking hours.
MAX_PATTERNS = 100_000
MAX_NAME_LENGTH = 1_000
MAX_PATTERN_LENGTH = 10_000_000


def resolve(selection: Selection, catalog: Catalog) -> Selected:
    """Applies the patterns in order. Raises ``SelectionError`` naming the first that is wrong."""
    edits = Edits()
    for pattern, indices in _entries(selection):
        try:
            removes, name, indices = parse_pattern(pattern, indices)
            if indices is not None and catalog.names_a_list(name):
                raise SelectionError(
                    f"brackets pick rows of tensors, not members of a list. Write '{name}.3' for a member, "
                    f"or '{name}.*' with brackets for rows of every tensor in it"
                )
            for tensor, picked in pick_parts(_match(name, catalog), indices):
                edits.record(tensor, picked, adds=not removes)
        except SelectionError as error:
            raise SelectionError(f"pattern {quote(pattern)}: {error}") from None
    return catalog.ordered(edits.result())


def checked_selection(selection: object) -> Selection:
    """Checks a selection as far as is possible without a model, and returns it in a form that can be read twice."""
    patterns = pattern_list(selection)
    if isinstance(selection, Mapping):
        return dict(selection)
    return selection if isinstance(selection, str) else patterns


def pattern_list(patterns: object) -> list[str]:
    """Checks a list of patterns. A single string counts as a list of one."""
    if isinstance(patterns, str):
        patterns = [patterns]
    if not isinstance(patterns, Iterable) or isinstance(patterns, bytes) or getattr(patterns, "ndim", 1) == 0:
        raise SelectionError(f"a selection is a list of name patterns, not {type(patterns).__name__}")
    listed = []
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise SelectionError(f"a pattern is a string such as 'model.layers.3', not {type(pattern).__name__}")
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise SelectionError(f"pattern {quote(pattern)} is longer than {MAX_PATTERN_LENGTH:,} characters")
        listed.append(pattern)
        if len(listed) > MAX_PATTERNS:
            raise SelectionError(f"a selection holds at most {MAX_PATTERNS:,} patterns")
    # Each process would iterate over a set in a different order.
    if isinstance(patterns, set | frozenset) and any(pattern.lstrip().startswith("!") for pattern in listed):
        raise SelectionError("'!' takes away from earlier patterns, and a set has no order; use a list")
    return listed


def pick_parts(tensors: Iterable[TensorInfo], indices: object) -> Iterator[tuple[TensorInfo, Part]]:
    """Yields each tensor with the given rows or columns of it. ``None`` means the whole tensor."""
    by_shape: dict[tuple[int, ...], Part] = {}
    for tensor in tensors:
        if indices is None:
            yield tensor, tensor.whole
            continue
        if not tensor.shape:
            raise SelectionError(f"{tensor.name} is a scalar and has no rows")
        if tensor.shape not in by_shape:
            try:
                by_shape[tensor.shape] = part_from(indices, tensor.shape)
            except SelectionError as error:
                raise SelectionError(f"for {tensor.name}, {error}") from None
        yield tensor, by_shape[tensor.shape]


def _entries(selection: Selection) -> list[tuple[str, object]]:
    indices = selection if isinstance(selection, Mapping) else {}
    return [(pattern, indices.get(pattern)) for pattern in pattern_list(selection)]


def parse_pattern(pattern: str, indices: object = None) -> tuple[bool, str, object]:
    """Returns whether the pattern removes (``!``), its name part, and its indices."""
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
        if indices is not None:
            raise SelectionError("its rows are given twice, in brackets and as its value")
        indices = parse_indices(rest[:-1])
    return text.startswith("!"), name, None if indices is True else indices


def _match(name: str, catalog: Catalog) -> list[TensorInfo]:
    found = catalog.match(name)
    if not found and (pattern := pattern_for_name_on_disk(name, catalog)):
        raise SelectionError(f"the model's experts are rows of fused tensors; select that expert with {pattern!r}")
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
