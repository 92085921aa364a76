"""Compares a checkpoint with its base model, and notices a wrong base."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...errors import CheckpointError, name_some
from ..format.fingerprint import fingerprint_of
from ..format.schema import Parameter
from ..storage.reader import Advance
from .base_model import BaseWeights, with_rows
from .hugging_face import exported_name, text_config
from .weights import Weights

_DEPTH = re.compile(r"n_layers?|(num|encoder|decoder)_(hidden_|decoder_)?layers")


class Changed(NamedTuple):
    """A parameter that differs from the base model's."""

    parameter: Parameter
    lines: tuple[torch.Tensor, torch.Tensor] | None
    """The rows and the columns in which a matrix differs. None for other tensors, and for those that the base lacks."""
    is_resized: bool


class Difference:
    """Owns the pairing of a checkpoint's tensors with those of the base model, by their names."""

    def __init__(self, weights: Weights, base: BaseWeights, dtype: torch.dtype | None) -> None:
        self._weights, self._base, self._dtype = weights, base, dtype
        self._manifest = manifest = weights.reader.manifest
        names = [*(name for parameter in manifest.parameters for name in parameter.names), *weights.buffers(None)]
        plain = {name: exported_name(name, manifest.hugging_face) for name in names}
        self._plain = {name: own for name, (adapter, own) in plain.items() if adapter is None}
        self._config = text_config(manifest.hugging_face.config) if manifest.hugging_face else {}
        self._items = base.by_name(set(self._plain.values()), manifest)

    def changed(self, advance: Advance = lambda _: None) -> list[Changed]:
        """Reads both models once. Raises if the base is not the one that the run started from."""
        parameters = [parameter for parameter in self._manifest.parameters if parameter.name in self._plain]
        self._check_depth()
        found, absent = [], []
        for parameter in parameters:
            old = self._of_base(parameter.names, parameter.shape, parameter.dtype)
            if old is None:
                absent.append(parameter)
                found.append(Changed(parameter, None, False))
            else:
                found += self._compare(parameter, old)
            advance(parameter.numel * parameter.dtype.itemsize)
        # A new head is absent from any base.
        if 2 * sum(p.numel for p in absent) > sum(p.numel for p in parameters):
            raise self._wrong_base(f"it lacks {name_some(p.name for p in absent)}, or has them in other shapes")
        return found

    def changed_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        own = self._weights.buffers(None)
        for name, value in self._weights.buffers(self._dtype).items():
            old = self._of_base([name], list(value.shape), own[name].dtype)
            if old is None or not torch.equal(old, own[name]):
                yield name, value

    def delta(self, parameter: Parameter, dim: int, indices: torch.Tensor) -> torch.Tensor:
        """What the run has added to these rows or columns."""
        old, new = self._of_base(parameter.names, parameter.shape, parameter.dtype), self.trained(parameter)
        assert old is not None
        return (new.index_select(dim, indices).double() - old.index_select(dim, indices)).to(new.dtype)

    def trained(self, parameter: Parameter) -> torch.Tensor:
        return self._weights.tensor(parameter, self._dtype)

    def _compare(self, parameter: Parameter, old: torch.Tensor) -> list[Changed]:
        rows, old = len(old) if old.dim() else 1, with_rows(old, parameter.shape)
        is_resized = bool(parameter.shape) and rows != parameter.shape[0]
        if parameter.omitted and fingerprint_of(old, parameter.dtype, parameter.stored) != parameter.fingerprint:
            raise self._wrong_base(f"its {parameter.name} has other values")
        if parameter.omitted and not parameter.parts and not is_resized:
            return []
        new = self._weights.tensor(parameter, self._dtype, base=old)
        differs = torch.ones_like(new, dtype=torch.bool)
        # Under ``checkpoint.frozen_dtype`` an unchanged weight was stored rounded.
        for dtype in {parameter.dtype, *(part.dtype for part in parameter.parts)}:
            differs &= (new != old.to(dtype).to(new.dtype)) & ~(new.isnan() & old.isnan())
        if is_resized:
            differs[rows:] = True
        elif not differs.any():
            return []
        elif self._was_left_alone(parameter, new, differs):
            raise self._wrong_base(f"its {parameter.name} has other values")
        lines = (differs.any(1).nonzero()[:, 0], differs.any(0).nonzero()[:, 0]) if new.dim() == 2 else None
        return [Changed(parameter, lines, is_resized)]

    def _was_left_alone(self, parameter: Parameter, trained: torch.Tensor, differs: torch.Tensor) -> bool:
        """Whether the run provably did not make these differences, so that the base must be another."""
        # Scripts edit the rows of tokens before they train, and an adapter can hold such edits.
        if parameter.omitted or parameter.shape[:1] == [self._config.get("vocab_size")]:
            return False
        if (part := parameter.changeable) is None:
            return parameter.base
        if not differs.index_fill(part.dim, torch.from_numpy(part.listed()), False).any():
            return False
        return fingerprint_of(trained, parameter.dtype, part) == parameter.base_fingerprint

    def _check_depth(self) -> None:
        """A base with more layers has all of the run's tensors, and is another model all the same."""
        try:
            theirs = text_config(json.loads((self._base.folder / "config.json").read_bytes()))
        except (OSError, ValueError):
            return
        for key in filter(_DEPTH.fullmatch, self._config.keys() & theirs.keys()):
            if theirs[key] != self._config[key]:
                raise self._wrong_base(f"its {key} is {theirs[key]}, and the run's is {self._config[key]}")

    def _of_base(self, names: list[str], shape: list[int], dtype: torch.dtype) -> torch.Tensor | None:
        """The base model's tensor, which may have another number of rows."""
        items = (self._items.get(self._plain.get(name, name)) for name in names)
        fitting = (i for i in items if i and len(i.shape) == len(shape) and list(i.shape[1:]) == shape[1:])
        return next((item.read().to(dtype) for item in fitting), None)

    def _wrong_base(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"{self._weights.reader.path} was trained from another base model than {self._base.path}: {problem}. Give "
            "the model that the run started from with --base"
        )
