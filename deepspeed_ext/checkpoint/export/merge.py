"""Folds the active LoRA adapters into the base weights, one tensor at a time. PEFT is not imported."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import partial
from typing import Any, NamedTuple

import regex
import torch

from ...errors import CheckpointError, name_some
from ...selection.catalog import unwrapped
from ..format.dtypes import convert
from ..format.schema import HuggingFace, Parameter
from .hugging_face import exported_name, is_plain_lora
from .output_files import Item
from .weights import Weights

BY_HAND = "Build the PEFT model, call deepspeed_ext.checkpoint.load_state_dict_from_zero_checkpoint on it, and then"

# An option that matches this and is not in _KNOWN turns on a variant whose forward is not that of LoRA.
_VARIANT = regex.compile(r"use_.*|.*_config|alora_invocation_tokens|layer_replication|target_parameters")
_KNOWN = {"use_dora", "use_rslora", "loftq_config", "eva_config", "corda_config", "lora_ga_config"}
# The models of transformers whose linear layers store their weights transposed.
_TRANSPOSING = {"gpt2", "openai-gpt", "imagegpt"}


class _Update(NamedTuple):
    """The change that one adapter makes to one tensor: ``up @ down``, or for a bias ``up`` alone, times ``scale``."""

    up: str
    down: str | None
    scale: float
    transposed: bool = False
    magnitude: str | None = None
    """The name of DoRA's magnitude vector."""


class Merge:
    """Owns the list of the merged model's tensors. The constructor raises if any tensor of an adapter is left over."""

    def __init__(self, weights: Weights, dtype: torch.dtype | None) -> None:
        manifest = weights.reader.manifest
        if manifest.hugging_face is None or not manifest.hugging_face.adapters:
            raise CheckpointError(f"{weights.reader.path} has no adapter to merge")
        self._weights, self._dtype, self._model = weights, dtype, manifest.hugging_face
        self._active = _active_adapters(self._model, manifest.active_adapters)
        self._parameters = {unwrapped(name): p for p in manifest.parameters for name in p.names}
        self._unused = {name for name in self._parameters if exported_name(name, self._model)[0] in self._active}
        self.unties = False
        """Whether tensors that the model ties have come to differ."""
        self.items = [item for parameter in manifest.parameters for item in self._items_of(parameter)]
        if self._unused:
            raise _cannot_merge(f"{name_some(sorted(self._unused))} is not plain LoRA or DoRA")
        buffers = {unwrapped(name): buffer for name, buffer in weights.buffers(dtype).items()}
        for name, buffer in buffers.items():
            if target := self._target(name, buffers):
                self.items.append(Item.of(target, buffer))

    def _items_of(self, parameter: Parameter) -> list[Item]:
        """Returns several items for a tied parameter if the adapters change its layers differently."""
        by_updates: dict[tuple[_Update, ...], list[str]] = defaultdict(list)
        replaced = False
        for name in map(unwrapped, parameter.names):
            if target := self._target(name, self._parameters):
                self._unused.discard(name)
                by_updates[tuple(self._updates(name, parameter))].append(target)
            replaced |= target is None and ".original_module." in name
        self.unties |= len(parameter.names) > 1 and (replaced or len(by_updates) > 1)
        dtype = self._weights.output_dtype(parameter.dtype, self._dtype)
        return [
            Item(names, parameter.shape, dtype, partial(self._read, parameter, each))
            for each, names in by_updates.items()
        ]

    def _target(self, name: str, known: Container[str]) -> str | None:
        """Returns the tensor's name in the merged model, or None if it is merged into or replaced by another."""
        copies = [f".modules_to_save.{adapter}." for adapter in self._active]
        if ".original_module." in name and any(name.replace(".original_module.", c) in known for c in copies):
            return None
        for copy in copies:
            name = name.replace(copy, ".")
        adapter, target = exported_name(name, self._model)
        return target if adapter is None else None

    def _updates(self, name: str, parameter: Parameter) -> Iterator[_Update]:
        layer, _, field = name.rpartition(".base_layer.")
        for adapter in self._active if layer else ():
            is_table = f"{layer}.lora_embedding_A.{adapter}" in self._parameters
            form = f"{layer}.lora_embedding_{{}}.{adapter}" if is_table else f"{layer}.lora_{{}}.{adapter}.weight"
            down, up = form.replace("{}", "A"), form.replace("{}", "B")
            bias, magnitude = f"{layer}.lora_B.{adapter}.bias", f"{layer}.lora_magnitude_vector.{adapter}.weight"
            if down not in self._parameters or up not in self._parameters:
                continue
            config, (rank, *inputs) = self._model.adapters[adapter], self._parameters[down].shape
            scale = _alpha(config, layer.removeprefix(self._model.prefix))
            scale /= math.sqrt(rank) if config.get("use_rslora") else rank
            if field == "bias" and bias in self._parameters:
                self._unused.discard(bias)
                yield _Update(bias, None, scale)
            elif field == "weight":
                shape = [self._parameters[up].shape[0], *inputs]
                if parameter.shape not in (shape, shape[::-1]) or not parameter.dtype.is_floating_point:
                    raise _cannot_merge(f"{name} is quantized, or is a grouped convolution")
                transposed = (
                    is_table or parameter.shape != shape or (shape == shape[::-1] and self._transposes(layer, config))
                )
                self._unused -= {down, up, magnitude}
                yield _Update(up, down, scale, transposed, magnitude if magnitude in self._parameters else None)

    def _transposes(self, layer: str, config: dict[str, Any]) -> bool:
        """Whether a layer stores its weight transposed. The shape of a square weight does not tell."""
        if self._model.transposed is not None:
            return layer in self._model.transposed
        if self._model.config.get("model_type") in _TRANSPOSING:
            return True
        # PEFT's fan_in_fan_out describes only the last layer that it wrapped.
        parts = {part.get("model_type") for part in self._model.config.values() if isinstance(part, dict)}
        if config.get("fan_in_fan_out") or parts & {*_TRANSPOSING, "clvp_decoder"}:
            raise _cannot_merge(f"a checkpoint of format 1 does not say whether {layer} is transposed")
        return False

    def _read(self, parameter: Parameter, updates: tuple[_Update, ...]) -> torch.Tensor:
        if not updates:
            return self._weights.tensor(parameter, self._dtype)

        def exact(name: str) -> torch.Tensor:
            return self._weights.tensor(self._parameters[name], torch.float32)

        merged = self._weights.tensor(parameter, torch.float32)
        for update in updates:
            by_output = merged.T if update.transposed else merged
            up = exact(update.up)
            change = up if update.down is None else up.flatten(1) @ exact(update.down).flatten(1)
            by_output += change.mul_(update.scale).view(by_output.shape)
            if update.magnitude is not None:
                factors = exact(update.magnitude).flatten() / by_output.flatten(1).norm(dim=1)
                by_output *= factors.view(-1, *[1] * (merged.dim() - 1))
        return convert(merged, self._weights.output_dtype(parameter.dtype, self._dtype), parameter.name)


def _active_adapters(model: HuggingFace, recorded: dict[str, list[str]]) -> list[str]:
    active = [name for name in recorded.get("") or list(model.adapters)[:1] if name in model.adapters]
    for name in active:
        config = model.adapters[name]
        if not is_plain_lora(config):
            raise _cannot_merge(f"the adapter {name!r} is not LoRA, or has trainable tokens")
        if options := [key for key, value in config.items() if value and _VARIANT.fullmatch(key) and key not in _KNOWN]:
            raise _cannot_merge(f"the adapter {name!r} has {name_some(options)}")
        if config.get("use_dora") and len(active) > 1:
            raise _cannot_merge(f"the DoRA adapter {name!r} is active together with another")
    if model.merged:
        raise _cannot_merge("the checkpoint was saved between merge_adapter and unmerge_adapter")
    if model.config.get("quantization_config"):
        raise _cannot_merge("the base model is quantized")
    return active


def _alpha(config: dict[str, Any], layer: str) -> float:
    """Returns a layer's alpha. As in PEFT, the first pattern that matches the end of the layer's path counts."""
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if regex.fullmatch(rf"(?:.*\.)?(?:{pattern})", layer, timeout=10):
            return float(alpha)
    return float(config["lora_alpha"])


def _cannot_merge(reason: str) -> CheckpointError:
    return CheckpointError(f"export cannot merge here: {reason}. {BY_HAND} merge_and_unload")
