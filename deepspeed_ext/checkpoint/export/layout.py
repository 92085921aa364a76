"""Converts a model's tensors to those of its files, which may be fused, split or renamed, a few at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from .output_files import Item

Tensors = dict[str, torch.Tensor]
Convert = Callable[[Tensors], Tensors]


def converted(items: Iterable[Item], convert: Convert) -> Iterator[Item]:
    """Yields what ``convert`` would make of all the tensors. Reading a result reads only the tensors that it needs."""
    by_name = {name: item for item in items for name in item.names}
    hollow = {name: item.on_meta() for name, item in by_name.items()}
    for names, outputs in _independent_groups(hollow, convert, convert(hollow), depth=1):
        group = _Group({name: by_name[name] for name in names}, convert)
        for name, output in outputs.items():
            yield Item([name], output.shape, output.dtype, partial(group.take, name))


def _independent_groups(
    inputs: Tensors, convert: Convert, outputs: Tensors, depth: int
) -> Iterator[tuple[list[str], Tensors]]:
    """Split meta tensors by submodule for as long as converting the parts gives what converting them together does."""
    if len(inputs) > 1:
        parts: dict[tuple[str, ...], Tensors] = defaultdict(dict)
        for name, value in inputs.items():
            parts[tuple(name.split(".")[:depth])][name] = value
        results = [outputs] if len(parts) == 1 else _convert_apart(list(parts.values()), convert, outputs)
        if results:
            for part, own in zip(parts.values(), results, strict=True):
                yield from _independent_groups(part, convert, own, depth + 1)
            return
    yield list(inputs), outputs


def _convert_apart(parts: list[Tensors], convert: Convert, together: Tensors) -> list[Tensors]:
    try:
        results = [convert(part) for part in parts]
    except Exception:  # the conversion worked on all inputs together, so this part lacks one
        return []
    shapes = sorted((name, tuple(value.shape)) for part in results for name, value in part.items())
    return results if shapes == sorted((name, tuple(value.shape)) for name, value in together.items()) else []


class _Group:
    """Owns tensors that must be converted together, and converts them when the first result is needed."""

    def __init__(self, inputs: dict[str, Item], convert: Convert) -> None:
        self._inputs = inputs
        self._convert = convert
        self._outputs: Tensors = {}

    def take(self, name: str) -> torch.Tensor:
        if not self._outputs:
            whole = {key: item.read() for key, item in self._inputs.items()}
            self._outputs = self._convert(whole)
        output = self._outputs.pop(name)
        # A view, such as one expert of many, would keep all of its base in memory.
        is_view = output.untyped_storage().nbytes() > output.nbytes
        return output.clone(memory_format=torch.contiguous_format) if is_view else output.contiguous()
