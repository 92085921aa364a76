"""Finds PEFT's adapters in a live model. They are recognized by their attributes, since PEFT may not be installed."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from ..selection.catalog import unwrapped

# PEFT's files name tensors as a PeftModel does, also if the adapter was injected into the model itself.
PEFT_PREFIX = "base_model.model."
# The names under which PEFT's layers hold the module that they have wrapped.
PEFT_WRAPPERS = ("base_layer", "original_module", "token_adapter")
# The buffers of torch's norms, which change in training although the norm is frozen.
RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

_WAS_MERGED = "_deepspeed_ext_was_merged"


class AdapterKeys:
    """Gives the key under which one adapter's file can hold a tensor of the base model.

    PEFT loads every key of that file into the model. The model then has only this adapter, so the layers that only
    other adapters have wrapped have their plain names again.
    """

    def __init__(self, adapter: str, tensors: Iterable[str]) -> None:
        """``tensors`` names the tensors of all adapters."""
        own = (unwrapped(name) for name in tensors if adapter in name.split("."))
        self._wrapped = {path for name in own for path in _ancestors(name)}

    def of(self, name: str) -> str:
        parts = unwrapped(name).split(".")
        return ".".join(
            part
            for index, part in enumerate(parts)
            if part not in PEFT_WRAPPERS or ".".join(parts[:index]) in self._wrapped
        )


def merged_layers(model: nn.Module) -> list[str]:
    """Lists the layers whose base weights hold an adapter now."""
    return [unwrapped(path) for path, module in model.named_modules() if vars(module).get("merged_adapters")]


def note_rounding(layer: nn.Module) -> None:
    """Records that a merge and its exact reversal have left rounding errors in this layer's base weights."""
    vars(layer)[_WAS_MERGED] = True


def is_rounded(model: nn.Module, name: str) -> bool:
    """Tells whether the layer of this base weight was given to ``note_rounding``."""
    with suppress(AttributeError):  # the layer has been removed
        return _WAS_MERGED in vars(model.get_submodule(name.partition(".base_layer.")[0]))
    return False


def once_merged_layers(model: nn.Module) -> list[str]:
    """Lists the layers that hold an adapter now, or were given to ``note_rounding``."""
    noted = [unwrapped(path) for path, module in model.named_modules() if _WAS_MERGED in vars(module)]
    return sorted({*noted, *merged_layers(model)})


def layer_of(name: str) -> str | None:
    """Returns the path of the adapted layer that has this base weight, or None if no adapter wraps the weight."""
    layer, found, _ = unwrapped(name).partition(".base_layer.")
    return layer if found else None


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
