"""Searches the base model's files for the weights that a checkpoint omitted."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from .directory import StrPath
from .fingerprint import fingerprint_text, partial_fingerprint
from .schema import Parameter


class BaseWeights:
    """Indexes the tensors of a base model, which is a safetensors file or a folder of them.

    Names in such files often differ from the model's, by a prefix or by a renaming at load time. So a weight is
    recognized by its shape and fingerprint, and names only decide what is tried first.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        found = [self.path] if self.path.is_file() else sorted(self.path.glob("*.safetensors"))
        if not found:
            raise CheckpointError(f"the base model {path} is not a safetensors file, or a folder that has one")
        self._by_shape: dict[tuple[int, ...], list[tuple[Path, str]]] = defaultdict(list)
        self._fingerprints: dict[tuple[Path, str, torch.dtype], str] = {}
        for file in found:
            with _opened(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    self._by_shape[tuple(tensors.get_slice(name).get_shape())].append((file, name))

    def find(self, parameter: Parameter) -> torch.Tensor | None:
        paths = [name.replace(".base_layer.", ".").split(".")[::-1] for name in parameter.names]

        def likeness(candidate: tuple[Path, str]) -> int:
            backwards = candidate[1].split(".")[::-1]
            return max(sum(map(operator.eq, path, backwards)) for path in paths)

        for file, name in sorted(self._by_shape[tuple(parameter.shape)], key=likeness, reverse=True):
            key = (file, name, parameter.dtype)
            if self._fingerprints.get(key, parameter.fingerprint) != parameter.fingerprint:
                continue
            with _opened(file) as tensors:
                whole = tensors.get_tensor(name).to(parameter.dtype)
            self._fingerprints[key] = fingerprint_text(partial_fingerprint(whole.view(-1), 0, parameter.dtype))
            if self._fingerprints[key] == parameter.fingerprint:
                return whole
        return None


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as tensors:
            yield tensors
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read the base model's {file}: {error}") from error
