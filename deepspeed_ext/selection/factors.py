"""Resolves ``lr_scale``, a mapping from patterns to factors, to a factor for each row or column."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from ..errors import ConfigError, SelectionError
from .catalog import Catalog, Selected, TensorInfo
from .indexing import part_from
from .part import Part, refuse_crossing
from .patterns import parse_pattern, resolve


class Factors:
    """Owns the factor of every element of a model. Of the patterns that match one the last counts; none gives 1."""

    def __init__(self, by_pattern: Mapping[str, float], catalog: Catalog) -> None:
        """Raises ``ConfigError`` for a pattern that does not fit the model."""
        try:
            for pattern in by_pattern:
                resolve(pattern, catalog)
            resolve(list(by_pattern), catalog)  # refuses rows and columns of one tensor
        except SelectionError as error:
            raise ConfigError(f"lr_scale: {error}") from None
        self._by_pattern = dict(by_pattern)
        self._picked: dict[tuple[str, str], Part] = {}  # by pattern and name, so that it serves a replacement too
        self.follow(catalog)

    @property
    def is_used(self) -> bool:
        return bool(self._by_pattern)

    @property
    def part_patterns(self) -> list[str]:
        return [pattern for pattern in self._by_pattern if parse_pattern(pattern)[2] is not None]

    @property
    def divided(self) -> list[TensorInfo]:
        """The tensors whose rows or columns have different factors."""
        return [tensor for tensor, parts in self._by_tensor.items() if len(parts) > 1]

    def follow(self, catalog: Catalog) -> None:
        """Read the patterns again, after a change to the model. It cannot fail, since that change cannot be undone."""
        self._by_tensor: dict[TensorInfo, dict[float, Part]] = {}
        for pattern, factor in self._by_pattern.items():
            for tensor in catalog.match(parse_pattern(pattern)[1]):
                part, before = self._part(pattern, tensor), self._by_tensor.get(tensor, {1.0: tensor.whole})
                if part and not any(map(part.crosses, before.values())):
                    rests = {other: rest for other, own in before.items() if (rest := own - part)}
                    self._by_tensor[tensor] = rests | {factor: part | rests.get(factor)}

    def check(self, selected: Selected) -> None:
        """Raises if a tensor trains by rows and has factors by columns, or the reverse."""
        for tensor, part in selected.items():
            for own in self._by_tensor.get(tensor, {}).values():
                refuse_crossing(tensor, part, own, ", and lr_scale has divided this one")

    def split(self, tensor: TensorInfo, part: Part) -> dict[float, Part]:
        """Divides a part of a tensor by the factors of its elements."""
        self.check({tensor: part})
        factors = self._by_tensor.get(tensor, {1.0: part})
        return {factor: both for factor, own in factors.items() if (both := part & own)}

    def of(self, tensor: TensorInfo, part: Part) -> float:
        """The factor of a part that ``split`` would leave in one piece."""
        factors = self._by_tensor.get(tensor, {}).items()
        return next((factor for factor, own in factors if own.is_whole or part.first in own.indices), 1.0)

    def _part(self, pattern: str, tensor: TensorInfo) -> Part | None:
        """Where a tensor has lost rows or columns that the pattern names, the pattern keeps those that remain."""
        indices = parse_pattern(pattern)[2]
        if indices is None:
            return tensor.whole
        with suppress(SelectionError):
            self._picked[pattern, tensor.name] = part_from(indices, tensor.shape or (1,))
        picked = self._picked.get((pattern, tensor.name))
        return picked and picked.within(tensor.shape)
