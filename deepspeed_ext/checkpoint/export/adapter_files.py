"""Divides the tensors of a PEFT model's checkpoint among the base model and the files of its adapters."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...errors import CheckpointError, name_some
from ...model.adapters import PEFT_PREFIX, RUNNING_STATISTICS, AdapterKeys, layer_of
from ...selection.catalog import unwrapped
from ..format.schema import HuggingFace, Manifest, foreign_errors
from .hugging_face import exported_name, is_plain_lora
from .merge import BY_HAND
from .output_files import Item
from .skeleton import build_skeleton
from .weights import Weights


def trained_parameters(manifest: Manifest) -> set[str]:
    """Names the parameters that are known to have trained. Format 1 knows only those that still have state."""
    names = {name for cohort in manifest.cohorts for name in cohort.rows}
    names.update(name for layer in (manifest.history.layers if manifest.history else ()) for name in layer.tensors)
    marked = set(manifest.hugging_face.trained if manifest.hugging_face else ())
    return names | {p.name for p in manifest.parameters if not marked.isdisjoint(map(unwrapped, p.names))}


class AdapterFiles:
    """Owns the tensors of each adapter's file, and those of the base model under their plain names.

    An adapter's file also holds every base tensor that the run has changed, so that it gives the trained model on top
    of the original base.
    """

    def __init__(self, weights: Weights, model: HuggingFace, dtype: torch.dtype | None) -> None:
        self._weights, self._model = weights, model
        manifest = weights.reader.manifest
        items = weights.items(manifest.parameters, dtype)
        by_name = {unwrapped(name): item for item in items for name in item.names}
        divide = _divide_lora if all(map(is_plain_lora, model.adapters.values())) else _divide_with_peft
        plain_names, self.adapters = divide(by_name, model)
        self.base = [
            item._replace(names=names)
            for item in items
            if (names := [plain_names[name] for name in map(unwrapped, item.names) if name in plain_names])
        ]

        changed = [name for name in (*self._changed_parameters(), *self._changed_buffers()) if name in plain_names]
        if model.merged and (twice := [name for name in changed if layer_of(name)]):
            raise CheckpointError(
                f"the checkpoint was saved between merge_adapter and unmerge_adapter, so {name_some(twice)} hold the "
                "adapter already, and a load would add it a second time"
            )
        for adapter, listed in self.adapters.items():
            keys = AdapterKeys(adapter, by_name.keys() - plain_names.keys())
            extra = {("" if model.prefix else PEFT_PREFIX) + keys.of(name): by_name[name] for name in changed}
            present = {name for item in listed for name in item.names}
            listed += [item._replace(names=[key]) for key, item in extra.items() if key not in present]

    def _changed_parameters(self) -> list[str]:
        manifest = self._weights.reader.manifest
        trained, once_merged = trained_parameters(manifest), set(self._model.once_merged)
        changed = []
        for parameter in manifest.parameters:
            names = [unwrapped(name) for name in parameter.names]
            # An adapter brings its own copy in place of each original_module.
            replaced = any(".original_module." in name for name in names)
            rounded = not parameter.reached and any(layer_of(name) in once_merged for name in names)
            may_differ = not (parameter.base or (parameter.omitted and not parameter.parts) or replaced or rounded)
            read = partial(self._weights.tensor, parameter, None)
            if parameter.name in trained or (may_differ and not self._base_has(names[0], read)):
                changed += names
        return changed

    def _changed_buffers(self) -> list[str]:
        """A checkpoint does not say which buffers have changed, so they are compared with the base model's files."""
        buffers = {unwrapped(name): value for name, value in self._weights.buffers(None).items()}
        buffers = {name: value for name, value in buffers.items() if ".original_module." not in name}
        if self._model.config.get("quantization_config"):  # its buffers are the quantized weights
            return [name for name in buffers if name.endswith(RUNNING_STATISTICS)]
        return [name for name, value in buffers.items() if not self._base_has(name, value.detach)]

    def _base_has(self, name: str, read: Callable[[], torch.Tensor]) -> bool:
        """The base model's files, if they are on this machine, only help to keep the adapters' files small."""
        base = self._weights.known_base
        return base is not None and base.has(name, read())


Division = tuple[dict[str, str], dict[str, list[Item]]]
"""The plain name of each tensor of the base model, and the tensors of each adapter under their keys in its file."""


def _divide_lora(items: dict[str, Item], model: HuggingFace) -> Division:
    """For plain LoRA the names are enough, so this needs neither PEFT nor the model's code."""
    plain_names, files = {}, {adapter: list[Item]() for adapter in model.adapters}
    for name, item in items.items():
        adapter, exported = exported_name(name, model)
        if adapter is None:
            plain_names[name] = exported
        else:
            files[adapter].append(item._replace(names=[exported]))
    return plain_names, files


def _divide_with_peft(items: dict[str, Item], model: HuggingFace) -> Division:
    """Each method names its saved tensors in its own way, so ask PEFT, on a model with only the adapters' values."""
    problem, advice = "export cannot build this model with its adapters", f". {BY_HAND} save_pretrained"
    with foreign_errors(problem, advice), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT warns about creating the adapters, which the run has done already
        return _ask_peft(items, model)


def _ask_peft(items: dict[str, Item], model: HuggingFace) -> Division:
    import peft

    skeleton: Any = build_skeleton(model)
    if skeleton is None:
        raise TypeError(f"the model's class is not one of {model.library}")
    plain = defaultdict(list)
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        plain[tensor].append(name)
    wrapped: Any = None
    for adapter, saved in model.adapters.items():
        config = peft.get_peft_config({**copy.deepcopy(saved), **_without_initial_data(saved)})
        if wrapped is None:
            wrapped = peft.get_peft_model(skeleton, config, adapter, autocast_adapter_dtype=False)
        else:
            wrapped.add_adapter(adapter, config)

    plain_names, values = {}, {}
    for name, tensor in wrapped.state_dict(keep_vars=True).items():
        saved_name = name if model.prefix else name.removeprefix(PEFT_PREFIX)
        if tensor not in plain:
            values[name] = items[saved_name].read()
        elif name.startswith("base_model.") and saved_name in items:
            # Tied tensors have several plain names, and wrappers only add parts to a name.
            parts = set(name.split("."))
            plain_names[saved_name] = max(plain[tensor], key=lambda known: -len(set(known.split(".")) - parts))
    wrapped.load_state_dict(values, strict=False, assign=True)
    files = {}
    for adapter in model.adapters:
        state = peft.get_peft_model_state_dict(wrapped, adapter_name=adapter, save_embedding_layers=False)
        # A tensor that is still on the meta device is the base model's. AdapterFiles adds it if it has changed.
        files[adapter] = [Item.of(key, value.detach()) for key, value in state.items() if not value.is_meta]
    return plain_names, files


def _without_initial_data(config: dict[str, Any]) -> dict[str, Any]:
    """Returns options that make the adapter cheap to create. The saved values replace the initial ones anyway."""
    cheap = {"prompt_tuning_init": "RANDOM", "init_lora_weights": True, "inference_mode": False}
    return {key: value for key, value in cheap.items() if key in config}
