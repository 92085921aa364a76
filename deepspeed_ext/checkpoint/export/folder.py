"""Exports a checkpoint as a folder for ``from_pretrained``."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ...errors import CheckpointError, name_some
from ...model.adapters import PEFT_PREFIX
from ...model.provenance import rewrites_base
from ...selection.catalog import unwrapped
from ..format.dtypes import dtype_name
from ..format.schema import HuggingFace
from ..storage.reader import Advance
from .adapter_files import AdapterFiles
from .companions import GENERATION_CONFIG, Companions, has_tokenizer
from .conversions import as_saved
from .hugging_face import is_plain_lora, plain_shapes, untied, with_dtype
from .merge import Merge
from .output_files import (
    DIFFUSERS_SAFETENSORS,
    SAFETENSORS,
    Item,
    output_folder,
    write_diffusers_lora,
    write_file,
    write_json,
    write_shards,
)
from .weights import Weights


class Export:
    """Owns the list of tensors for each output file. The constructor checks that the export is possible.

    A PEFT model's adapters are written beside the model, as PEFT does, unless they are merged into it.
    """

    def __init__(self, weights: Weights, dtype: torch.dtype | None, merge: bool = False, whole: bool = True) -> None:
        """``whole=False`` writes only a PEFT model's adapters."""
        manifest = weights.reader.manifest
        self._weights = weights
        self._model = model = manifest.hugging_face or _diffusers_model_of_base(weights)
        self._dtype = dtype_name(dtype or weights.main_dtype)
        self._adapters: dict[str, list[Item]] = {}
        self._unties = False
        if merge:
            merged = Merge(weights, dtype)
            items, self._unties = merged.items, merged.unties
        elif model and model.adapters:
            divided = AdapterFiles(weights, model, dtype)
            items, self._adapters = divided.base, divided.adapters
        else:
            listed = weights.items(manifest.parameters, dtype)
            items = [item._replace(names=[*map(unwrapped, item.names)]) for item in listed]

        self._whole: list[Item] | None = None
        """The model's tensors, or None if only adapters are written. Their configs then say where the base is."""
        omitted = [parameter.name for parameter in manifest.parameters if parameter.omitted]
        if whole and (not omitted or weights.base is not None):
            self._whole = self._as_saved(items)
        elif not self._adapters:
            raise CheckpointError(
                f"{weights.reader.path} leaves out {name_some(omitted)}; give the base model's folder with --base"
            )
        for file in self._adapters.values():
            _check_names(file)

    @property
    def nbytes(self) -> int:
        files = (self._whole or [], *self._adapters.values())
        return sum(item.nbytes * len(item.names) for items in files for item in items)

    def write(self, output: Path, max_shard_size: int, advance: Advance = lambda _: None) -> Path | None:
        """Returns the folder that the tokenizer came from, which is ``output`` if that had one, or None."""
        base, model = self._weights.base, self._model
        if base is not None and output.resolve() == base.folder.resolve():
            raise CheckpointError(f"exporting to {output} would overwrite the base model; choose another folder")
        if self._whole is None and (output / "config.json").exists():
            raise CheckpointError(
                f"{output} holds a model, which from_pretrained would mistake for the adapter's base; choose another "
                "folder, or export the whole model with --base"
            )

        def reporting(items: list[Item]) -> list[Item]:
            return [item.reporting(advance) for item in items]

        with output_folder(output) as folder:
            if model is None:
                write_shards(reporting(self._whole or []), folder / SAFETENSORS, max_shard_size)
                return None
            companions = Companions(self._weights.reader, None if base is None else base.path, model)
            if self._whole is not None:
                place = folder / "base_model" if _needs_peft_model(model, self._adapters) else folder
                place.mkdir(exist_ok=True)
                name = DIFFUSERS_SAFETENSORS if model.library == "diffusers" else SAFETENSORS
                write_shards(reporting(self._whole), place / name, max_shard_size)
                self._write_configs(model, companions, place)
            for adapter, items in self._adapters.items():
                self._write_adapter(model, adapter, reporting(items), folder)
            companions.copy_settings(folder, output)
            return output if has_tokenizer(output) else companions.copy_tokenizer(folder)

    def _as_saved(self, items: list[Item]) -> list[Item]:
        model = self._model
        if model and model.merged and self._adapters:
            raise CheckpointError(
                "the checkpoint was saved between merge_adapter and unmerge_adapter, so its model holds the adapter "
                "already. Export the adapter alone, from a save with exclude_frozen_parameters and without --base"
            )
        tied = model.tied if model and not self._unties else []
        unsaved = set(model.unsaved if model else ())
        saved = []
        for item in items:
            # A tie that from_pretrained does not know of needs the tensor under each name.
            names = [name for name in dict.fromkeys(item.names) if name not in unsaved]
            if names:
                saved.append(item._replace(names=[name for name in names if name not in tied] or names[:1]))
        _check_names(saved)
        return as_saved(saved, model, plain_shapes(self._weights.reader.manifest)) if model else saved

    def _write_configs(self, model: HuggingFace, companions: Companions, folder: Path) -> None:
        companions.copy_model_code(folder)
        if model.library == "diffusers":
            write_json(folder / "config.json", model.config)
            return
        config = with_dtype(untied(model.config) if self._unties else model.config, self._dtype)
        write_json(folder / "config.json", {**config, "dtype": self._dtype})
        if model.generation_config is None:
            companions.copy_generation_config(folder)
        else:
            write_json(folder / GENERATION_CONFIG, model.generation_config)

    def _write_adapter(self, model: HuggingFace, adapter: str, items: list[Item], folder: Path) -> None:
        config: dict[str, Any] = {**model.adapters[adapter], "inference_mode": True}
        if rewrites_base(config):  # the file has the rewritten weights, which must not be decomposed a second time
            config["init_lora_weights"] = True
        if self._whole is not None and not _needs_peft_model(model, self._adapters):
            config["base_model_name_or_path"] = None  # the exported model must not be swapped for the original
        # from_pretrained loads the adapter at the top; PEFT cannot read one in shards.
        place = folder if adapter == next(iter(model.adapters)) else folder / adapter
        place.mkdir(exist_ok=True)
        write_file(items, place / "adapter_model.safetensors")
        write_json(place / "adapter_config.json", config)
        if model.library == "diffusers" and is_plain_lora(config):
            own = [item._replace(names=[item.names[0].removeprefix(PEFT_PREFIX)]) for item in items]
            write_diffusers_lora(own, config, place)


def _needs_peft_model(model: HuggingFace, adapters: dict[str, list[Item]]) -> bool:
    """Whether the model needs a folder of its own: transformers fails beside an adapter that it cannot inject."""
    first = model.adapters[next(iter(adapters))] if adapters else {}
    return "num_virtual_tokens" in first or first.get("peft_type") in ("ADAPTION_PROMPT", "XLORA")


def _diffusers_model_of_base(weights: Weights) -> HuggingFace | None:
    """Checkpoints before format 3 lack the config of a diffusers model, so the base model's is used."""
    with suppress(OSError, ValueError, TypeError):
        config = json.loads((weights.base.path / "config.json").read_bytes()) if weights.base else {}
        if "_diffusers_version" in config:
            return HuggingFace(config=config, library="diffusers")
    return None


def _check_names(items: list[Item]) -> None:
    counts = Counter(["__metadata__", *(name for item in items for name in item.names)])  # safetensors' own entry
    if taken := [name for name, count in counts.items() if count > 1]:
        raise CheckpointError(f"the model cannot be exported: two entries of a file would be named {name_some(taken)}")
