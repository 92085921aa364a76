"""Finds PEFT's adapters in a live model. They are recognized by their attributes, since PEFT may not be installed."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from ..selection.catalog import unwrapped


def adapter_names(model: nn.Module) -> set[str]:
    """Names the parameters that PEFT added, whether or not they train. No base model has them."""
    roots = set()
    for path, module in model.named_modules():
        children = vars(module).get("adapter_layer_names", getattr(type(module), "adapter_layer_names", ()))
        for child in (*children, "prompt_encoder") if "prompt_encoder" in module._modules else children:
            roots.add(f"{path}.{child}" if path else child)
    return {name for name, _ in model.named_parameters() if not roots.isdisjoint(_ancestors(name))} if roots else set()


def active_adapters(model: nn.Module) -> dict[str, list[str]]:
    """Lists the adapters that a forward uses, by the path of each module that PEFT has wrapped or injected."""
    return {path: _active(holder) for path, holder in _holders(model)}


def activate(model: nn.Module, adapters: Mapping[str, list[str]]) -> None:
    """Restores the active adapters.

    Otherwise a run that changed adapters would resume training one that its forward does not use.
    """
    for path, holder in _holders(model):
        names = adapters.get(path)
        if not names or names == _active(holder) or not set(names) <= set(holder.peft_config):
            continue
        if _is_wrapper(holder) and len(names) == 1:
            holder.set_adapter(names[0])
        elif _is_wrapper(holder):  # a PeftModel takes one, and the tuner inside it several
            holder.base_model.set_adapter(names)
        else:
            importlib.import_module("peft.functional").set_adapter(holder, names)


def _holders(module: nn.Module, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if _is_wrapper(module) or "peft_config" in vars(module):
        yield unwrapped(".".join(path)), module
    else:
        for name, child in module.named_children():
            yield from _holders(child, (*path, name))


def _is_wrapper(module: nn.Module) -> bool:
    # Looked up on the class, since wrappers forward unknown attributes to what they wrap.
    return hasattr(type(module), "peft_config")


def _active(holder: Any) -> list[str]:
    layers = (module for module in holder.modules() if hasattr(type(module), "adapter_layer_names"))
    return list(getattr(holder if _is_wrapper(holder) else next(layers, None), "active_adapters", []))


def _ancestors(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]
