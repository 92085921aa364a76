"""Records what an export needs to know about a transformers, diffusers or PEFT model."""

from __future__ import annotations

import itertools
import json
import os
from typing import Any

import torch
from torch import nn

from ...model.adapters import PEFT_WRAPPERS, active_adapters, merged_layers, once_merged_layers
from ...model.provenance import trained_names
from ...selection.catalog import unwrapped
from ..format.schema import HuggingFace, Manifest
from .conversions import record_conversions


def describe(model: nn.Module) -> HuggingFace | None:
    """Collects the model's configs and ties. Returns None for a model that ``from_pretrained`` could not build."""
    root: Any = getattr(model, "_orig_mod", model)
    inner = root.get_base_model() if is_peft_model(root) else root
    if is_diffusers_model(inner):
        own: dict[str, Any] = {"library": "diffusers", "config": json.loads(inner.to_json_string())}
    elif hasattr(type(inner), "save_pretrained") and hasattr(getattr(inner, "config", None), "to_json_string"):
        own = {
            "config": {**json.loads(inner.config.to_json_string()), "architectures": [type(inner).__name__]},
            "conversions": record_conversions(inner),
        }
    else:
        return None
    path = next(name for name, module in root.named_modules() if module is inner)
    generation = getattr(inner, "generation_config", None)
    configs = dict(getattr(root, "peft_config", None) or {})
    active = active_adapters(root).get("", []) if configs else []
    layers = {name: vars(module) for name, module in root.named_modules()} if configs else {}
    return HuggingFace(
        **own,
        transposed=[unwrapped(name) for name, layer in layers.items() if layer.get("fan_in_fan_out")],
        merged=bool(configs and merged_layers(root)),
        once_merged=once_merged_layers(root) if configs else [],
        trained=sorted(map(unwrapped, trained_names(root))) if configs else [],
        unsaved=sorted(getattr(inner, "_keys_to_ignore_on_save", None) or ()),
        generation_config=None if generation is None else json.loads(generation.to_json_string()),
        tied=sorted(getattr(inner, "all_tied_weights_keys", None) or ()),
        prefix=f"{path}." if path else "",
        name_or_path=_whereabouts(str(getattr(inner.config, "_name_or_path", ""))),
        adapters={
            name: json.loads(json.dumps(configs[name].to_dict(), default=_plain))
            for name in sorted(configs, key=lambda name: name not in active)
        },
    )


def is_peft_model(model: nn.Module) -> bool:
    # Looked up on the class, since wrappers forward unknown attributes to what they wrap.
    return hasattr(type(model), "get_base_model")


def is_diffusers_model(model: nn.Module) -> bool:
    return hasattr(type(model), "save_pretrained") and hasattr(type(model), "save_config")


def is_plain_lora(adapter_config: dict[str, Any]) -> bool:
    """Tells whether ``exported_name`` knows all of this adapter's tensors."""
    return adapter_config.get("peft_type") == "LORA" and not adapter_config.get("trainable_token_indices")


def exported_name(name: str, model: HuggingFace | None) -> tuple[str | None, str]:
    """Returns the LoRA adapter that has a tensor, or None, and its name in that adapter's or the model's file."""
    if model is None or not model.adapters:
        return None, unwrapped(name)
    parts = unwrapped(name).removeprefix(model.prefix).split(".")
    for index, (holder, adapter) in enumerate(itertools.pairwise(parts)):
        if adapter in model.adapters and (holder.startswith("lora_") or holder == "modules_to_save"):
            kept = parts[: index + (holder != "modules_to_save")] + parts[index + 2 :]
            return adapter, ".".join(["base_model", "model", *kept])
    return None, ".".join(part for part in parts if part not in PEFT_WRAPPERS)


def plain_shapes(manifest: Manifest) -> dict[str, torch.Tensor]:
    """Returns a tensor on the meta device for each parameter, under its name in the model without adapters."""
    return {
        exported_name(name, manifest.hugging_face)[1]: torch.empty(p.shape, dtype=p.dtype, device="meta")
        for p in manifest.parameters
        for name in p.names
    }


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config of a composite model's language model, or else the config itself."""
    return config.get("text_config") or config


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Sets the dtype throughout a config, since that of a composite model also names the dtype of each part."""
    return {
        key: with_dtype(value, dtype) if isinstance(value, dict) else dtype if key == "dtype" and value else value
        for key, value in config.items()
    }


def _whereabouts(name: str) -> str | None:
    return os.path.abspath(name) if os.path.isdir(name) else name or None


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """Turns off ``tie_word_embeddings``, except in T5 and its kin, which would also stop scaling their output.

    Those models load a head that differs even with the flag on.
    """
    if config.get("is_encoder_decoder"):
        return config
    parts = {"text_config": untied(config["text_config"])} if isinstance(config.get("text_config"), dict) else {}
    return {**config, **parts, "tie_word_embeddings": False}


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
