"""Tracks the tensors that a fresh copy of the base model would not have, which no checkpoint may leave out.

The marks are stored on the modules, so they outlive an engine. Otherwise the next stage of training would mistake the
weights that this stage trained for the base model's.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import nn

from ..selection import Catalog

_CREATED = "_deepspeed_ext_created"
_REWRITING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")


def mark_created(model: nn.Module, names: Iterable[str]) -> None:
    """Records that these tensors are not the base model's, so that no checkpoint leaves them out."""
    for name in names:
        path, _, key = name.rpartition(".")
        vars(model.get_submodule(path)).setdefault(_CREATED, set()).add(key)


def created_names(model: nn.Module, catalog: Catalog) -> set[str]:
    modules = model.named_modules()
    marked = {f"{path}.{key}" if path else key for path, module in modules for key in vars(module).get(_CREATED, ())}
    return {name for name, tensor in catalog.tensors.items() if not marked.isdisjoint(tensor.names)}


def made_by_libraries(model: nn.Module) -> set[str]:
    """Names the parameters that transformers or PEFT may have filled at random or rewritten after the base loaded."""
    changed: set[nn.Parameter] = set()
    for module in model.modules():
        # This is the frozen original of one of PEFT's modules_to_save, which is often a new head.
        if (original := module._modules.get("original_module")) is not None and "modules_to_save" in module._modules:
            changed.update(original.parameters())
        if any(rewrites_base(config.to_dict()) for config in vars(module).get("peft_config", {}).values()):
            changed.update(param for name, param in module.named_parameters() if "base_layer" in name.split("."))
    owner: Any = next((module for module in model.modules() if hasattr(type(module), "get_input_embeddings")), None)
    if owner is not None and _vocabulary_may_be_resized(getattr(owner, "config", None)):
        for find in (owner.get_input_embeddings, owner.get_output_embeddings):
            with suppress(NotImplementedError):  # a speech model has a vocabulary, and no table for its input
                if isinstance(table := find(), nn.Module):
                    changed.update(table.parameters())
    return {name for name, param in model.named_parameters() if param in changed}


def rewrites_base(adapter_config: dict[str, Any]) -> bool:
    """Tells whether creating this adapter moves a part of the base weights into it."""
    return str(adapter_config.get("init_lora_weights")).lower().startswith(_REWRITING_INITS)


def _vocabulary_may_be_resized(config: Any) -> bool:
    if not getattr(config, "name_or_path", None):
        return False
    try:
        if not hasattr(config.get_text_config(), "vocab_size"):
            return False
        loaded = type(config).from_pretrained(config.name_or_path, local_files_only=True)
        return bool(loaded.get_text_config().vocab_size != config.get_text_config().vocab_size)
    except Exception:  # the files are gone, or came from a cache_dir, subfolder or revision that the config forgets
        return True
