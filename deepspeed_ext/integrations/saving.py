"""Wraps the libraries' own saves in a job that has our block.

A sharded model must not write empty tensors, and a saved adapter must hold the base weights that have changed too.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .. import compat
from ..errors import CheckpointError, name_some
from ..model import adapters
from ..model.provenance import note_block
from ..unsharded.saved_state import State, adapter_state, changed_base_names, empty_entries, is_in_our_job, refuse_empty
from .deepspeed_config import block_of


def note_engine(original: Callable, engine: compat.Engine, *args: Any, **kwargs: Any) -> None:
    """Notes on the model whether its engine has our block, since a script may save it after the engine is gone."""
    original(engine, *args, **kwargs)
    note_block(engine.module, block_of(compat.config_of(engine)) is not None)


def save_model(original: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_in_our_job(model):
        return original(model, *args, **kwargs)
    arguments = inspect.signature(original).bind(model, *args, **kwargs).arguments
    writes = arguments.get("is_main_process", True)
    if hasattr(type(model), "should_save_on_this_rank"):
        writes = model.should_save_on_this_rank(writes)
    if not _only_attends(arguments, writes):
        state = arguments.get("state_dict")
        if hasattr(type(model), "get_adapter_state_dict") and vars(model).get("_hf_peft_config_loaded"):
            model.get_adapter_state_dict(state_dict=state)  # only the adapter is saved, and injected_state checks it
        else:
            refuse_empty(empty_entries(model, model.state_dict() if state is None else state))
    return original(model, *args, **kwargs)


def _only_attends(arguments: Mapping[str, Any], writes: bool) -> bool:
    """Whether this rank only takes part in another rank's save. A gathered state dict is None on such a rank."""
    return not writes and arguments.get("state_dict", ()) is None


class _Unwritten(dict[str, Any]):
    """The state dict of a rank that writes no file, and has been given no weights."""


def save_peft_model(original: Callable, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    writes = inspect.signature(original).bind(model, *args, **kwargs).arguments.get("is_main_process", True)
    if kwargs.get("state_dict", ()) is None and is_in_our_job(model):
        kwargs["state_dict"] = _Unwritten() if _only_attends(kwargs, writes) else model.state_dict()
    return original(model, *args, **kwargs)


def peft_model_state(
    original: Callable, model: nn.Module, state_dict: State | None = None, adapter_name: str = "default", **kwargs: Any
) -> State:
    """``PeftModel.save_pretrained`` writes what this returns."""
    if isinstance(state_dict, _Unwritten):
        return {}

    def select(state: State | None) -> State:
        return original(model, state_dict=state, adapter_name=adapter_name, **kwargs)

    return adapter_state(model, adapter_name, state_dict, select)


def injected_state(
    original: Callable, model: Any, adapter_name: str | None = None, state_dict: State | None = None
) -> State:
    """``save_pretrained`` of a transformers model writes what this returns, if the model has an adapter."""
    adapter = adapter_name or model.active_adapters()[0]
    return adapter_state(model, adapter, state_dict, lambda state: original(model, adapter, state))


def save_lora_adapter(original: Callable, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if is_in_our_job(model):
        params = {name: model.get_parameter(name) for name in sorted(adapters.adapter_names(model))}
        refuse_empty(empty_entries(model, params))
        if changed := changed_base_names(model):
            raise CheckpointError(
                f"save_lora_adapter would leave out {name_some(changed, limit=3)}, which have trained. Call "
                "dsx.hf.save_pretrained(model, directory) on every rank instead"
            )
    return original(model, *args, **kwargs)
