"""Exports a checkpoint as a folder for ``from_pretrained``."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError, name_some, warn
from .companions import GENERATION_CONFIG, Companions, has_tokenizer
from .dtypes import dtype_name
from .hugging_face import exported_name, untied, with_dtype
from .merge import BY_HAND, Merge
from .output_files import SAFETENSORS, Item, output_folder, write_json, write_shards
from .provenance import rewrites_base
from .reader import Advance
from .schema import HuggingFace, Parameter
from .weights import Weights


def items_of(weights: Weights, parameters: Iterable[Parameter], dtype: torch.dtype | None) -> list[Item]:
    """Lists these parameters and all buffers for writing, under the names that they had in the model."""
    items = [
        Item(p.names, p.numel * weights.output_dtype(p.dtype, dtype).itemsize, partial(weights.tensor, p, dtype))
        for p in parameters
    ]
    return items + [Item([name], buffer.nbytes, buffer.clone) for name, buffer in weights.buffers(dtype).items()]


class Export:
    """Owns the list of tensors for each output file. The constructor checks that the export is possible.

    A PEFT model's adapters are written beside the model, as PEFT does, unless they are merged into it.
    """

    def __init__(self, weights: Weights, dtype: torch.dtype | None, merge: bool = False) -> None:
        manifest = weights.reader.manifest
        self._weights = weights
        self._model = model = manifest.hugging_face
        self._files: dict[str | None, list[Item]] = defaultdict(list)  # by adapter
        _check_adapters(model)
        self._unties = False
        if merge:
            merged = Merge(weights, dtype)
            self._unties = merged.unties
            self._files[None] = [self._without_tied_names(item) for item in merged.items]
        for item in () if merge else items_of(weights, manifest.parameters, dtype):
            self._add(item)
        for items in self._files.values():
            _check_names(items)
        self._dtype = dtype_name(dtype or weights.main_dtype)

        omitted = [parameter.name for parameter in manifest.parameters if parameter.omitted]
        if omitted and weights.base is None:
            # An adapter brings its own copy in place of each original_module.
            needed = [p.name for p in weights.available() if not any(".original_module." in name for name in p.names)]
            if merge or any(exported_name(name, model)[0] is None for name in needed):
                raise CheckpointError(
                    f"{weights.reader.path} leaves out {name_some(omitted)}; give the base model's folder with --base"
                )
            if buffers := weights.buffers(None):
                warn(
                    f"adapters alone do not hold the buffers {name_some(buffers)}; if training changed them, use --base"
                )
            self._files.pop(None, None)  # only adapters differ from the base, and their configs say where that is

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes * len(item.names) for items in self._files.values() for item in items)

    def write(self, output: Path, max_shard_size: int, advance: Advance = lambda _: None) -> Path | None:
        """Returns the folder that the tokenizer came from, which is ``output`` if that had one, or None."""
        base, model = self._weights.base, self._model
        if base is not None and output.resolve() == (base.path.parent if base.path.is_file() else base.path).resolve():
            raise CheckpointError(f"exporting to {output} would overwrite the base model; choose another folder")
        if None not in self._files and (output / "config.json").exists():
            raise CheckpointError(
                f"{output} holds a model, which from_pretrained would mistake for the adapter's base; choose another "
                "folder, or export the whole model with --base"
            )

        def reporting(item: Item) -> torch.Tensor:
            tensor = item.read()
            advance(item.nbytes)
            return tensor

        with output_folder(output) as folder:
            for adapter, listed in self._files.items():
                items = [item._replace(read=partial(reporting, item)) for item in listed]
                if adapter is None:
                    write_shards(items, folder / SAFETENSORS, max_shard_size)
                elif model is not None:
                    # from_pretrained loads the adapter at the top; PEFT cannot read one in shards.
                    place = folder if adapter == next(iter(model.adapters)) else folder / adapter
                    place.mkdir(exist_ok=True)
                    write_shards(items, place / "adapter_model.safetensors", math.inf)
                    write_json(place / "adapter_config.json", self._adapter_config(model.adapters[adapter]))
            if model is None:
                return None
            companions = Companions(self._weights.reader.path, None if base is None else base.path, model)
            if None in self._files:
                config = with_dtype(untied(model.config) if self._unties else model.config, self._dtype)
                write_json(folder / "config.json", {**config, "dtype": self._dtype})
                companions.copy_model_code(folder)
                if model.generation_config is None:
                    companions.copy_generation_config(folder)
                else:
                    write_json(folder / GENERATION_CONFIG, model.generation_config)
            return output if has_tokenizer(output) else companions.copy_tokenizer(folder)

    def _adapter_config(self, saved: dict[str, Any]) -> dict[str, Any]:
        config = {**saved, "inference_mode": True}
        if None in self._files:
            # The base is now the exported model. It must not be swapped for the original or decomposed a second time.
            config["base_model_name_or_path"] = None
            if rewrites_base(config):
                config["init_lora_weights"] = True
        return config

    def _add(self, item: Item) -> None:
        by_adapter: dict[str | None, list[str]] = defaultdict(list)
        for name in item.names:
            adapter, exported = exported_name(name, self._model)
            by_adapter[adapter].append(exported)
        for adapter, names in by_adapter.items():
            self._files[adapter].append(self._without_tied_names(item._replace(names=names)))

    def _without_tied_names(self, item: Item) -> Item:
        """A tie that from_pretrained does not know of needs the tensor under each name."""
        tied = self._model.tied if self._model and not self._unties else []
        needed = [name for name in dict.fromkeys(item.names) if name not in tied]
        return item._replace(names=needed or item.names[:1])


def _check_names(items: list[Item]) -> None:
    counts = Counter(["__metadata__", *(name for item in items for name in item.names)])  # safetensors' own entry
    if taken := [name for name, count in counts.items() if count > 1]:
        raise CheckpointError(f"the model cannot be exported: two entries of a file would be named {name_some(taken)}")


def _check_adapters(model: HuggingFace | None) -> None:
    for name, config in model.adapters.items() if model else ():
        if config.get("peft_type") != "LORA" or config.get("trainable_token_indices"):
            raise CheckpointError(
                f"export writes LoRA adapters without trainable tokens, and {name!r} is not one. {BY_HAND} "
                "save_pretrained"
            )
