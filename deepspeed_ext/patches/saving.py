"""Stops a sharded model's own ``save_pretrained`` from writing empty tensors, in a job that has our block."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from .. import compat
from ..checkpoint.provenance import had_block, note_block
from ..config import BLOCK_KEY
from ..errors import CheckpointError, name_some
from ..given_block import is_given
from ..selection.catalog import unwrapped
from ..switching.pending_requests import find_request
from .deepspeed_config import block_of


def note_engine(original: Callable, engine: compat.Engine, *args: Any, **kwargs: Any) -> None:
    """The note is on the model, because a script may save it after the engine has been destroyed."""
    original(engine, *args, **kwargs)
    note_block(engine.module, block_of(compat.config_of(engine)) is not None)


def save_model(original: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_in_our_job(model):
        return original(model, *args, **kwargs)
    arguments = inspect.signature(original).bind(model, *args, **kwargs).arguments
    writes = arguments.get("is_main_process", True)
    if hasattr(type(model), "should_save_on_this_rank"):
        writes = model.should_save_on_this_rank(writes)
    if not only_attends(arguments, writes):
        state = arguments.get("state_dict")
        if hasattr(type(model), "get_adapter_state_dict") and vars(model).get("_hf_peft_config_loaded"):
            model.get_adapter_state_dict(state_dict=state)  # only that is saved, and ``peft_saving`` checks it
        else:
            refuse_empty(empty_entries(model, model.state_dict() if state is None else state))
    return original(model, *args, **kwargs)


def only_attends(arguments: Mapping[str, Any], writes: bool) -> bool:
    """Tells whether this rank just takes part in another's save. A gathered state dict is None on all but that rank."""
    return not writes and arguments.get("state_dict", ()) is None


def asks_for_block(config: Mapping[str, Any] | None) -> bool:
    """Tells whether a training engine that is built from this DeepSpeed config will have our block."""
    return config is not None and (is_given() or BLOCK_KEY in (config.get("zero_optimization") or ()))


def is_in_our_job(model: nn.Module) -> bool:
    """Tells whether the model is or was in an engine with our block, or is about to be."""
    if (known := had_block(model)) is not None:
        return known or is_given()
    integration = sys.modules.get("transformers.integrations.deepspeed")
    config = integration.deepspeed_config() if integration else None
    return is_given() or bool(find_request(model)) or asks_for_block(config)


def empty_entries(model: nn.Module, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Returns the entries of a state dict that are only ZeRO-3's placeholders for the model's parameters."""
    params = model.named_parameters(remove_duplicate=False)
    sharded = {
        unwrapped(name) for name, param in params if compat.is_sharded(param) and compat.full_shape(param).numel()
    }
    return {name: value for name, value in state.items() if unwrapped(name) in sharded and not value.numel()}


def refuse_empty(names: Collection[str]) -> None:
    if names:
        raise CheckpointError(
            f"ZeRO-3 has sharded {name_some(names, limit=3)}, so this save would write empty tensors. Call "
            "dsx.hf.save_pretrained(model, directory) on every rank instead"
        )
