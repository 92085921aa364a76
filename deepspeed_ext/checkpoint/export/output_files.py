"""Writes a state dict in Hugging Face's sharded layout, with one shard in memory at a time."""

from __future__ import annotations

import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from ...config.block import parse_size
from ...errors import CheckpointError
from ..format.dtypes import as_bytes
from ..format.safetensors_header import lay_out
from ..storage import files

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
DIFFUSERS_SAFETENSORS = "diffusion_pytorch_model.safetensors"

_MODEL_FILE = re.compile(r"((diffusion_)?pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_ADAPTER_FILE = re.compile(r"adapter_(model\.(safetensors|bin)|config\.json)|pytorch_lora_weights\.safetensors")


class Item(NamedTuple):
    """A tensor that is read when its shard is written."""

    names: list[str]
    shape: Sequence[int]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> Item:
        return cls([name], tensor.shape, tensor.dtype, tensor.clone)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reporting(self, advance: Callable[[int], object]) -> Item:
        """The same item, which tells ``advance`` its size once it has been read."""

        def read() -> torch.Tensor:
            tensor = self.read()
            advance(self.nbytes)
            return tensor

        return self._replace(read=read)

    def on_meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def read_all(items: Iterable[Item]) -> dict[str, torch.Tensor]:
    """Returns a state dict, in which the names of one item share a tensor."""
    tensors: dict[str, torch.Tensor] = {}
    for item in items:
        tensors.update(dict.fromkeys(item.names, item.read()))
    return tensors


def size_limit(max_shard_size: int | str) -> int:
    with suppress(ValueError):
        if limit := parse_size(max_shard_size):
            return limit
    raise CheckpointError(f"a shard size is a number of bytes, or like 500MB or 5GB, and not {max_shard_size!r}")


def write_shards(items: Iterable[Item], path: Path, max_size: float) -> None:
    """Writes the items to files. ``path`` is the file's name if one shard is enough; its suffix picks the format."""
    if path.suffix == ".safetensors":  # this format cannot give a tensor two names
        items = [item._replace(names=[name]) for item in items for name in item.names]
    shards: list[list[Item]] = [[]]
    size = 0
    for item in items:
        if shards[-1] and size + item.nbytes > max_size:
            shards.append([])
            size = 0
        shards[-1].append(item)
        size += item.nbytes
    if len(shards) == 1:
        write_file(shards[0], path)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = path.with_stem(f"{path.stem}-{number:05d}-of-{len(shards):05d}")
        write_file(shard, file)
        weight_map.update((name, file.name) for item in shard for name in item.names)
    total = sum(item.nbytes for shard in shards for item in shard)
    write_json(path.with_name(f"{path.name}.index.json"), {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_diffusers_lora(items: list[Item], config: Mapping[str, object], folder: Path) -> None:
    """Writes the one file that ``load_lora_adapter`` of diffusers reads."""
    metadata = {"lora_adapter_metadata": json.dumps(config, default=sorted)}
    write_file(items, folder / "pytorch_lora_weights.safetensors", metadata)


def write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")


@contextmanager
def output_folder(path: Path, adapters: bool = True, models: bool = True) -> Iterator[Path]:
    """Yields a scratch folder. Once all its files are written, they replace the model and its adapter in ``path``."""
    with files.io_errors("write", path):
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".exporting-", dir=path) as scratch:
            yield Path(scratch)
            written = [file for file in Path(scratch).rglob("*") if file.is_file()]
            for new in written:
                with new.open("rb") as file:
                    os.fsync(file.fileno())
            # Move an index after its shards and delete old files last, so that a killed export always leaves weights.
            for new in sorted(written, key=lambda file: file.name.endswith(".index.json")):
                target = path / new.relative_to(scratch)
                target.parent.mkdir(exist_ok=True)
                os.replace(new, target)
            # from_pretrained would prefer an old model.safetensors to a new index.
            for old in set(path.iterdir()) - {path / new.relative_to(scratch) for new in written}:
                if (models and _MODEL_FILE.fullmatch(old.name)) or (adapters and _ADAPTER_FILE.fullmatch(old.name)):
                    old.unlink()
            files.sync_directory(path)


def write_file(shard: list[Item], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    tensors = read_all(shard)
    try:
        if path.suffix == ".safetensors":
            layout = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
            header, offsets = lay_out(layout, {"format": "pt", **(metadata or {})})
            flats = (tensors[name].detach().cpu().flatten().contiguous() for name in offsets)
            with path.open("wb") as file:
                file.write(header)
                file.writelines(as_bytes(flat) for flat in flats if len(flat))
        else:
            torch.save(tensors, path)
    except RuntimeError as error:  # torch reports a full disk this way
        raise CheckpointError(f"cannot write {path}: {error}") from error
