"""Exports what a run has changed as a LoRA adapter, which plain PEFT loads on top of the base model.

A change to some columns of a matrix is the product of those columns' changes and a matrix of zeros and ones that puts
them in place. That product is a LoRA, with one rank for each column, and likewise for rows.
"""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...errors import CheckpointError
from ...model.adapters import PEFT_PREFIX
from ...selection.catalog import unwrapped
from ..format.schema import LayerKind, Manifest, Parameter
from ..storage.reader import Advance
from .base_model import BaseWeights
from .companions import Companions, has_tokenizer
from .difference import Changed, Difference
from .hugging_face import text_config
from .layer_kinds import layer_kinds
from .output_files import Item, output_folder, write_file, write_json
from .skeleton import build_skeleton
from .weights import Weights

# PEFT takes the head for these tasks from the adapter, so only a language model's task is named.
_TASKS = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM"}


class AdapterExport:
    """Owns the adapter's tensors and its config. The constructor compares the checkpoint with the base model."""

    def __init__(self, weights: Weights, base: BaseWeights, dtype: torch.dtype | None, advance: Advance) -> None:
        self._weights, self._base, self._dtype = weights, base, dtype
        self._manifest = weights.reader.manifest
        self._model = self._manifest.hugging_face
        self._difference = Difference(weights, base, dtype)
        self._kinds = _kinds(self._manifest)
        self.items: list[Item] = []
        self._ranks: dict[str, int] = {}
        self._tokens: dict[str, list[int]] = {}
        self._whole_modules: list[str] = []
        changed, buffers = self._difference.changed(advance), dict(self._difference.changed_buffers())
        self.resized = [each.parameter.name for each in changed if each.is_resized]
        """The tensors that the base model must be resized for, before the adapter is loaded."""
        self._changes_in = Counter(_module(name) for each in changed for name in each.parameter.names)
        rest = [each for each in changed if not (self._add_tokens(each) or self._add_lora(each))]
        if not self._ranks:
            rest = self._add_any_lora(rest)
        self._add_whole([each.parameter for each in rest], buffers)

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes * len(item.names) for item in self.items)

    def write(self, output: Path, advance: Advance = lambda _: None) -> Path | None:
        """Returns the folder that the tokenizer came from, or None."""
        if (output / "config.json").exists() or output.resolve() == self._base.folder.resolve():
            raise CheckpointError(
                f"{output} holds a model, which from_pretrained would mistake for the adapter's base; choose another "
                "folder"
            )
        items = [item._replace(names=[name]).reporting(advance) for item in self.items for name in item.names]
        with output_folder(output) as folder:
            write_file(items, folder / "adapter_model.safetensors")
            write_json(folder / "adapter_config.json", self._config())
            if self._model is None:
                return None
            companions = Companions(self._weights.reader, self._base.path, self._model)
            return output if has_tokenizer(output) else companions.copy_tokenizer(folder)

    def _config(self) -> dict[str, Any]:
        # Every layer's scale is 1, also in a serving engine that reads only ``r`` and ``lora_alpha``.
        rank = max(self._ranks.values())
        others = {f"^{re.escape(module)}": own for module, own in self._ranks.items() if own != rank}
        architecture = str((self._model.config.get("architectures") or [""])[0]) if self._model else ""
        kinds = {self._kinds[p.name] for p in self._manifest.parameters if _module(p.name) in self._ranks}
        return {
            "peft_type": "LORA",
            "task_type": next((task for end, task in _TASKS.items() if architecture.endswith(end)), None),
            "base_model_name_or_path": self._base.name,
            "inference_mode": True,
            "r": rank,
            "lora_alpha": rank,
            "rank_pattern": others,
            "alpha_pattern": others,
            "target_modules": list(self._ranks),
            "fan_in_fan_out": "transposed" in kinds,
            "bias": "none",
            "modules_to_save": self._whole_modules or None,
            "trainable_token_indices": self._tokens or None,
        }

    def _add_tokens(self, changed: Changed) -> bool:
        """Rows of an embedding or of the vocabulary's head. PEFT gives them to a tied head by itself."""
        parameter, model = changed.parameter, self._model
        kind, (name, *tied) = self._kinds[parameter.name], map(unwrapped, parameter.names)
        if changed.lines is None or len(rows := changed.lines[0]) == parameter.shape[0]:
            return False
        config = text_config(model.config) if model else {}
        is_head = kind == "linear" and not tied and parameter.shape[0] == config.get("vocab_size")
        ties_are_known = not tied or (len(tied) == 1 and model is not None and tied[0] in model.tied)
        is_alone = all(self._changes_in[_module(own)] == 1 for own in parameter.names)
        if not ((kind == "embedding" or is_head) and ties_are_known and is_alone and self._is_unique(_module(name))):
            return False
        self._tokens[_module(name)] = rows.tolist()
        key, shape = f"{_module(name)}.token_adapter.trainable_tokens_delta", (len(rows), parameter.shape[1])
        self._add(parameter, key, shape, lambda: self._difference.trained(parameter)[rows])
        return True

    def _add_lora(self, changed: Changed, at_any_size: bool = False) -> bool:
        parameter = changed.parameter
        if changed.lines is None or changed.is_resized or not self._takes_lora(parameter):
            return False
        dim = int(len(changed.lines[1]) < len(changed.lines[0]))
        indices, input_dim = changed.lines[dim], int(self._kinds[parameter.name] == "linear")
        if len(indices) * sum(parameter.shape) >= parameter.numel and not at_any_size:
            return False

        def factor(along: int) -> torch.Tensor:
            """One row for each rank, and one column for each index of the weight's dimension ``along``."""
            if along == dim:
                return torch.nn.functional.one_hot(indices, parameter.shape[dim])
            return self._difference.delta(parameter, dim, indices).movedim(dim, 0)

        module, inputs, outputs = _module(parameter.name), parameter.shape[input_dim], parameter.shape[1 - input_dim]
        self._ranks[module] = rank = len(indices)
        self._add(parameter, f"{module}.lora_A.weight", (rank, inputs), partial(factor, input_dim))
        self._add(parameter, f"{module}.lora_B.weight", (outputs, rank), lambda: factor(1 - input_dim).T)
        return True

    def _add_any_lora(self, rest: list[Changed]) -> list[Changed]:
        """PEFT refuses a LoRA without a target, so one layer gets a LoRA of zeros, or else one of full rank."""
        by_name = {each.parameter.name: each for each in rest}
        linear = [p for p in self._manifest.parameters if self._takes_lora(p) and _module(p.name) not in self._tokens]
        for parameter in sorted(linear, key=lambda p: (p.name in by_name, p.numel)):
            first = torch.zeros(1, dtype=torch.long)
            if self._add_lora(by_name.get(parameter.name, Changed(parameter, (first, first), False)), at_any_size=True):
                return [each for each in rest if each.parameter is not parameter]
        raise CheckpointError(
            "a LoRA needs a plain linear layer, and the checkpoint knows of none; export the whole model"
        )

    def _add_whole(self, parameters: list[Parameter], buffers: dict[str, torch.Tensor]) -> None:
        """A module without submodules goes into ``modules_to_save``. Other tensors overwrite the base model's."""
        every_buffer = self._weights.buffers(self._dtype)
        members: dict[str, list[Parameter]] = {}
        for parameter in self._manifest.parameters:
            for name in parameter.names:
                members.setdefault(_module(name), []).append(parameter)
        parents = {module.rsplit(".", n)[0] for module in members for n in range(1, module.count(".") + 1)}
        parents |= {"", *self._ranks, *map(_module, every_buffer)}
        for module in dict.fromkeys(_module(parameter.name) for parameter in parameters):
            if module not in parents and all(len(p.names) == 1 for p in members[module]) and self._is_unique(module):
                self._whole_modules.append(module)
        listed = {p.name: p for p in (*parameters, *(p for module in self._whole_modules for p in members[module]))}
        for parameter in listed.values():
            tied = self._model.tied if self._model else []
            names = [name for name in map(unwrapped, parameter.names) if name not in tied] or [parameter.name]
            for name in names:
                self._add(parameter, self._wrapped(name), parameter.shape, partial(self._difference.trained, parameter))
        self.items += [Item.of(PEFT_PREFIX + self._wrapped(name), value) for name, value in buffers.items()]

    def _add(self, parameter: Parameter, key: str, shape: Any, read: Any) -> None:
        dtype = self._weights.output_dtype(parameter.dtype, self._dtype)
        self.items.append(Item([PEFT_PREFIX + key], shape, dtype, lambda: read().to(dtype)))

    def _wrapped(self, name: str) -> str:
        module, _, key = unwrapped(name).rpartition(".")
        return f"{module}.base_layer.{key}" if module in self._ranks else unwrapped(name)

    def _takes_lora(self, parameter: Parameter) -> bool:
        return self._kinds[parameter.name] in ("linear", "transposed") and len(parameter.names) == 1

    def _is_unique(self, module: str) -> bool:
        """PEFT would also wrap any other module whose name ends in this one."""
        others = (name for parameter in self._manifest.parameters for name in map(unwrapped, parameter.names))
        return not any(f"{module}." in name and not name.startswith(f"{module}.") for name in others)


def _module(name: str) -> str:
    return unwrapped(name).rpartition(".")[0]


def _kinds(manifest: Manifest) -> dict[str, LayerKind | None]:
    """Earlier checkpoints do not record the kinds, so their model is built again if that is possible."""
    kinds = {parameter.name: parameter.layer for parameter in manifest.parameters}
    with suppress(ImportError):
        if not any(kinds.values()) and manifest.hugging_face and (model := build_skeleton(manifest.hugging_face)):
            found = layer_kinds(model)
            known = {name: found.get(param) for name, param in model.named_parameters(remove_duplicate=False)}
            return {name: known.get(unwrapped(name)) for name in kinds}
    return kinds
