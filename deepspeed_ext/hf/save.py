"""``save_pretrained`` for ZeRO-3. Rank 0 writes, and gathers each tensor just before writing its file."""

from __future__ import annotations

import json
import os
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ..api.engine_lookup import look_up
from ..checkpoint.export.conversions import Tensors, converted
from ..checkpoint.export.hugging_face import is_diffusers_model, is_peft_model
from ..checkpoint.export.output_files import (
    DIFFUSERS_SAFETENSORS,
    SAFETENSORS,
    Item,
    output_folder,
    size_limit,
    write_diffusers_lora,
    write_json,
    write_shards,
)
from ..errors import CheckpointError, ConfigError, UnsupportedError
from ..model.provenance import replace_marks
from ..unsharded.model_access import Fetch, with_whole_parameters
from ..unsharded.replica import replica
from ..unsharded.saved_state import adapter_state, changed_base_names
from ..unsharded.stand_in import StandIn
from .plain import transformers_model, without_zero3

_PEFT_OPTIONS = ("selected_adapters", "save_embedding_layers", "safe_serialization")


def save_pretrained(
    model: Any,
    directory: str | os.PathLike,
    max_shard_size: int | str = "5GB",
    save_original_format: bool = True,
    **peft_options: Any,
) -> None:
    """Write what ``model.save_pretrained(directory)`` would write if unsharded. For PEFT, that is the adapters.

    ``model`` is a transformers, diffusers or PEFT model, or its engine. Call it on every rank; the files are complete
    when it returns. Rank 0 writes, and holds one file's tensors at a time. ``peft_options`` are PEFT's
    ``selected_adapters``, ``save_embedding_layers`` and ``safe_serialization``.
    """
    access = look_up(model).access()

    with access.vote("save_pretrained"):
        found, path = transformers_model(access.module, diffusers_too=True), Path(directory)
        allowed = _PEFT_OPTIONS if is_peft_model(found) else ()
        if unknown := [key for key in peft_options if key not in allowed]:
            raise ConfigError(f"save_pretrained takes no {unknown[0]!r} for a {type(found).__name__}")
        if access.is_sharded and dist.get_world_size(access.group) != dist.get_world_size():
            raise UnsupportedError("save_pretrained needs a model that is sharded over all ranks")
        if path.is_file():
            raise CheckpointError(f"{path} is a file, and save_pretrained needs a directory")
        size = size_limit(max_shard_size)

    def write(fetch: Fetch) -> None:
        def hollow(whole: set[torch.Tensor]) -> Any:
            return replica(
                found, lambda param: fetch(param) if param in whole else StandIn(param, partial(fetch, param))
            )

        with without_zero3(), torch.no_grad():
            if getattr(found, "peft_config", None):
                changed = changed_base_names(found)
                twin = hollow(_adapter_parameters(hollow(set()), peft_options) | set(map(found.get_parameter, changed)))
                replace_marks(twin, changed)
                if is_diffusers_model(found):
                    _write_diffusers_adapters(twin, path)
                else:
                    twin.save_pretrained(str(path), **peft_options)
            elif is_diffusers_model(found):
                _write_diffusers_model(hollow(set()), path, size)
            else:
                _write_model(hollow(set()), path, size, save_original_format)

    is_first_rank = not dist.is_initialized() or not dist.get_rank()
    if access.is_sharded:
        with_whole_parameters(access, "save_pretrained", write)
    elif is_peft_model(found):  # unlike transformers, PEFT would write on every rank
        found.save_pretrained(str(path), is_main_process=is_first_rank, **peft_options)
    elif is_diffusers_model(found):
        if is_first_rank:
            write(lambda param: param.detach().cpu())
    else:
        found.save_pretrained(path, max_shard_size=size, save_original_format=save_original_format)


def _adapter_parameters(model: Any, options: dict[str, Any]) -> set[torch.Tensor]:
    """Returns the parameters behind the tensors that PEFT is going to save."""
    from peft import get_peft_model_state_dict

    embeddings = options.get("save_embedding_layers", "auto")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the save itself gives these warnings again
        states = [
            get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=embeddings)
            for adapter in model.peft_config
        ]
    return {value.source for state in states for value in state.values() if isinstance(value, StandIn)}


def _write_model(model: Any, path: Path, max_shard_size: int, original_format: bool) -> None:
    ignored = model._keys_to_ignore_on_save or ()
    state = {name: value for name, value in model.state_dict().items() if name not in ignored}
    state = {name: state[name] for name in _without_ties(model, state)}
    convert = partial(revert_weight_conversion, model) if original_format else dict
    with output_folder(path, adapters=False) as folder:
        model.save_pretrained(folder, state_dict={})  # the configs, and the code of a custom model
        write_shards(converted(_items(state), convert), folder / SAFETENSORS, max_shard_size)
        if (index := folder / f"{SAFETENSORS}.index.json").exists():
            document = json.loads(index.read_text(encoding="utf-8"))
            document["metadata"]["total_parameters"] = model.num_parameters()
            write_json(index, document)


def _without_ties(model: nn.Module, state: Tensors) -> list[str]:
    # transformers finds ties by their memory, so each parameter is represented by its own one-element tensor.
    tokens: dict[torch.Tensor, torch.Tensor] = defaultdict(lambda: torch.empty(1))
    shown = {name: tokens[value.source] if isinstance(value, StandIn) else value for name, value in state.items()}
    return list(remove_tied_weights_from_state_dict(shown, model))  # type: ignore[arg-type]


def _write_diffusers_model(model: Any, path: Path, max_shard_size: int) -> None:
    with output_folder(path, adapters=False) as folder:
        model.save_config(folder)
        write_shards(_items(model.state_dict()), folder / DIFFUSERS_SAFETENSORS, max_shard_size)


def _write_diffusers_adapters(model: Any, path: Path) -> None:
    from peft import get_peft_model_state_dict

    for number, (adapter, config) in enumerate(model.peft_config.items()):
        state = adapter_state(model, adapter, None, partial(get_peft_model_state_dict, model, adapter_name=adapter))
        with output_folder(path / adapter if number else path, models=False) as folder:
            write_diffusers_lora(_items(dict(state)), config.to_dict(), folder)


def _items(state: Tensors) -> list[Item]:
    return [
        Item([name], value.shape, value.dtype, value.read if isinstance(value, StandIn) else value.cpu)
        for name, value in state.items()
    ]
