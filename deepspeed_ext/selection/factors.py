"""Resolves ``lr_scale``, a mapping from patterns to factors, to a factor for each row."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress

from ..errors import ConfigError, SelectionError
from .catalog import Catalog, TensorInfo
from .indexing import rows_from
from .part import Part
from .patterns import parse_pattern, resolve
from .rows import NO_ROWS, Rows


class Factors:
    """Owns the factor of every row of a model. Of several patterns that match a row the last counts; none gives 1."""

    def __init__(self, by_pattern: Mapping[str, float], catalog: Catalog) -> None:
        """Raises ``ConfigError`` for a pattern that does not fit the model."""
        for pattern in by_pattern:
            try:
                resolve(pattern, catalog)
            except SelectionError as error:
                raise ConfigError(f"lr_scale: {error}") from None
        self._by_pattern = dict(by_pattern)
        self._picked: dict[tuple[str, str], Rows] = {}  # by pattern and name, so that it serves a replacement too
        self.follow(catalog)

    @property
    def is_used(self) -> bool:
        return bool(self._by_pattern)

    @property
    def row_patterns(self) -> list[str]:
        return [pattern for pattern in self._by_pattern if parse_pattern(pattern)[2] is not None]

    def follow(self, catalog: Catalog) -> None:
        """Read the patterns again, after a change to the model. It cannot fail, since that change cannot be undone."""
        self._by_tensor: dict[TensorInfo, dict[float, Rows]] = {}
        for pattern, factor in self._by_pattern.items():
            for tensor in catalog.match(parse_pattern(pattern)[1]):
                rows, before = self._rows(pattern, tensor), self._by_tensor.get(tensor, {1.0: tensor.whole.indices})
                parts = {other: rest for other, own in before.items() if (rest := own - rows)}
                self._by_tensor[tensor] = parts | ({factor: parts.get(factor, NO_ROWS) | rows} if rows else {})

    def split(self, tensor: TensorInfo, part: Part) -> dict[float, Part]:
        """Divides a part of a tensor by the factors of its elements."""
        factors = self._by_tensor.get(tensor, {1.0: part.indices})
        return {factor: Part(part.shape, both) for factor, own in factors.items() if (both := own & part.indices)}

    def of(self, tensor: TensorInfo, part: Part) -> float:
        """The factor of a part that ``split`` would leave in one piece."""
        factors = self._by_tensor.get(tensor, {}).items()
        return next((factor for factor, rows in factors if bisect_right(rows.edges, part.first_row) % 2), 1.0)

    def _rows(self, pattern: str, tensor: TensorInfo) -> Rows:
        """Where a tensor has lost rows that the pattern names, the pattern keeps those that remain."""
        indices = parse_pattern(pattern)[2]
        if indices is None:
            return tensor.whole.indices
        with suppress(SelectionError):
            self._picked[pattern, tensor.name] = rows_from(indices, tensor.shape or (1,))
        return self._picked.get((pattern, tensor.name), NO_ROWS) & tensor.whole.indices
