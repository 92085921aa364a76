"""Finds the base model's files, and searches them for the weights that a checkpoint omitted."""

from __future__ import annotations

import operator
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ...errors import CheckpointError
from ...selection import Part
from ..format.fingerprint import fingerprint_of
from ..format.schema import HuggingFace, Manifest, Parameter
from ..storage.directory import StrPath
from .conversions import as_loaded
from .hugging_face import plain_shapes
from .output_files import Item

_PIPELINE_INDEX = "model_index.json"


class BaseWeights:
    """Indexes the tensors of a base model, which is a file, a folder, or the name of a model in the hub's cache.

    Names in such files often differ from the model's, by a prefix or by a renaming at load time. So a weight is
    recognized by its shape and fingerprint, and names only decide what is tried first.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path) if Path(path).is_file() else _local_folder(str(path)) or Path(path)
        self.folder = self.path.parent if self.path.is_file() else self.path
        self.name = str(self.folder.resolve()) if Path(path).exists() else str(path)
        """What ``from_pretrained`` takes for this model."""
        found = [self.path] if self.path.is_file() else _weight_files(self.path)
        if not found:
            raise CheckpointError(
                f"the base model {path} is not a safetensors file, a folder with a model's weights, or the name of a "
                "model in the local cache of the hub"
            )
        self._stored = [item for file in found for item in _items_of(file)]
        self._by_shape: dict[tuple[int, ...], list[Item]] = defaultdict(list)
        self._add(self._stored)
        self._has_converted = False
        self._fingerprints: dict[tuple[int, torch.dtype, Part | None], str] = {}

    def find(self, parameter: Parameter, manifest: Manifest) -> torch.Tensor | None:
        """Returns an omitted weight, also one that transformers puts together from several of the files' tensors."""
        whole = self.search(parameter)
        return self.search(parameter) if whole is None and self._convert(manifest) else whole

    def by_name(self, names: Set[str], manifest: Manifest) -> dict[str, Item]:
        """Returns the tensors that ``from_pretrained`` would load under these names."""
        self._convert(manifest)
        items = {item.names[0]: item for listed in self._by_shape.values() for item in listed}
        # A model with a head has a prefix that the files of its backbone lack, or the reverse.
        ours, theirs = ({name.partition(".")[0] + "." for name in own} for own in (names, items))
        spellings = [{name: name.removeprefix(prefix) for name in names} for prefix in sorted(ours - theirs)]
        spellings += [{name: prefix + name for name in names} for prefix in sorted(theirs - ours)]
        best = max([{}, *spellings], key=lambda spelling: sum(name in items for name in spelling.values()))
        found = {name: items.get(name) or items.get(best.get(name, name)) for name in names}
        return {name: item for name, item in found.items() if item}

    def _convert(self, manifest: Manifest) -> bool:
        """Adds the tensors that transformers renames or puts together. Returns False if there is nothing to do."""
        if self._has_converted or not manifest.hugging_face:
            return False
        self._add(as_loaded(self._stored, manifest.hugging_face, plain_shapes(manifest)))
        self._has_converted = True
        return True

    def has(self, name: str, tensor: torch.Tensor) -> bool:
        """Compares these values with the one tensor in the files whose name is closest to ``name``."""
        candidates = self._candidates([name], tuple(tensor.shape))
        return any(torch.equal(item.read().to(tensor.dtype), tensor) for item in candidates[:1])

    def _add(self, items: list[Item]) -> None:
        for item in items:
            self._by_shape[tuple(item.shape)].append(item)

    def _candidates(self, names: list[str], *shapes: tuple[int, ...]) -> list[Item]:
        paths = [name.replace(".base_layer.", ".").split(".")[::-1] for name in names]

        def likeness(candidate: Item) -> int:
            backwards = candidate.names[0].split(".")[::-1]
            return max(sum(map(operator.eq, path, backwards)) for path in paths)

        return sorted((item for shape in shapes for item in self._by_shape[shape]), key=likeness, reverse=True)

    def search(self, parameter: Parameter) -> torch.Tensor | None:
        """As ``find``, among the tensors as the files have them."""
        shape, stored = tuple(parameter.shape), parameter.stored
        shapes = [shape]
        if stored and not stored.dim:  # the run may have resized the tensor, and stored the new rows
            shapes += [other for other in self._by_shape if other != shape and other and other[1:] == shape[1:]]
        for item in self._candidates(parameter.names, *shapes):
            key = (id(item), parameter.dtype, stored)
            if self._fingerprints.get(key, parameter.fingerprint) != parameter.fingerprint:
                continue
            whole = with_rows(item.read().to(parameter.dtype), shape)
            self._fingerprints[key] = fingerprint_of(whole, parameter.dtype, stored)
            if self._fingerprints[key] == parameter.fingerprint:
                return whole
        return None


def with_rows(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cuts the tensor, or adds rows of zeros, to give it the shape."""
    if tensor.shape == tuple(shape):
        return tensor
    return torch.cat([tensor[: shape[0]], tensor.new_zeros(max(shape[0] - len(tensor), 0), *shape[1:])])


def _local_folder(name: str) -> Path | None:
    """Returns the folder of this name, or the one in which the hub's cache has that model. Nothing is downloaded."""
    with suppress(ImportError, OSError, ValueError):
        if Path(name).is_dir():
            return Path(name)
        from huggingface_hub import try_to_load_from_cache

        for sign in ("config.json", _PIPELINE_INDEX):
            if isinstance(file := try_to_load_from_cache(name, sign), str):
                return Path(file).parent
    return None


def folders_of_base(model: HuggingFace) -> Iterator[Path]:
    """Yields the folders on this machine that the run says it loaded its model from."""
    names = [model.name_or_path, *(config.get("base_model_name_or_path") for config in model.adapters.values())]
    yield from filter(None, (_local_folder(name) for name in names if name and isinstance(name, str)))


def _weight_files(folder: Path) -> list[Path]:
    # A pipeline of diffusers has a folder for each of its models.
    where = "*/" if (folder / _PIPELINE_INDEX).is_file() else ""
    return sorted(folder.glob(f"{where}*.safetensors")) or sorted(folder.glob(f"{where}*pytorch_model*.bin"))


def _items_of(file: Path) -> list[Item]:
    """Lists a file's tensors. An item's dtype may be wrong, since each is converted to the run's dtype when read."""
    with _reading(file):
        if file.suffix == ".bin":
            state = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
            return [Item.of(name, tensor.contiguous()) for name, tensor in state.items()]
        with safe_open(file, framework="pt") as tensors:
            shapes: dict[str, Any] = {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
    return [Item([name], shape, torch.float32, partial(_read, file, name)) for name, shape in shapes.items()]


def _read(file: Path, name: str) -> torch.Tensor:
    with _reading(file), safe_open(file, framework="pt") as tensors:
        return tensors.get_tensor(name)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"cannot read the base model's {file}: {error}") from error
