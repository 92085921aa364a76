"""Makes a saved adapter hold the base weights that have changed too, which PEFT then loads with it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from .. import compat
from ..checkpoint import adapters
from ..checkpoint.provenance import changed_names, had_block, mark_trained
from ..errors import CheckpointError, name_some
from ..selection.catalog import unwrapped
from ..switching.job import job_of
from ..unsharded.replica import replica
from .saving import empty_entries, is_in_our_job, only_attends, refuse_empty

State = Mapping[str, Any]


class _Unwritten(dict[str, Any]):
    """The state dict of a rank that writes no file, and has been given no weights."""


def save_peft_model(original: Callable, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    writes = inspect.signature(original).bind(model, *args, **kwargs).arguments.get("is_main_process", True)
    if kwargs.get("state_dict", ()) is None and is_in_our_job(model):
        kwargs["state_dict"] = _Unwritten() if only_attends(kwargs, writes) else model.state_dict()
    return original(model, *args, **kwargs)


def peft_model_state(
    original: Callable, model: nn.Module, state_dict: State | None = None, adapter_name: str = "default", **kwargs: Any
) -> State:
    """``PeftModel.save_pretrained`` writes what this returns."""

    def select(state: State | None) -> State:
        return original(model, state_dict=state, adapter_name=adapter_name, **kwargs)

    return _complete(model, adapter_name, state_dict, select)


def injected_state(
    original: Callable, model: Any, adapter_name: str | None = None, state_dict: State | None = None
) -> State:
    """``save_pretrained`` of a transformers model writes what this returns, if the model has an adapter."""
    adapter = adapter_name or model.active_adapters()[0]
    return _complete(model, adapter, state_dict, lambda state: original(model, adapter, state))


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


def changed_base_names(model: Any) -> list[str]:
    """Names the parameters of the model under the adapters that loading the base model would not bring back."""
    if not had_block(model):
        return []
    params = dict(model.named_parameters(remove_duplicate=False))
    non_base = None
    if job := job_of(compat.optimizer_of(model)):
        shards = job.state.shards
        trained = [name for layer in job.switcher.history.record().layers for name in layer.tensors]
        ever, reached = ({shards[n].param for n in names if n in shards} for names in (trained, job.switcher.non_base))
        mark_trained(model, [name for name, param in params.items() if param in ever])
        non_base = {name for name, param in params.items() if param in reached}
    changed = changed_names(model, non_base)
    of_adapters = {params[name] for name in adapters.adapter_names(model)}
    # Prompt learning gives the embedding one more name, outside the base model.
    prefix = "base_model." if hasattr(type(model), "get_base_model") else ""
    return [
        name
        for name, param in params.items()
        if name in changed and param not in of_adapters and unwrapped(name).startswith(prefix)
    ]


def _complete(model: nn.Module, adapter: str, given: State | None, select: Callable[[State | None], State]) -> State:
    if isinstance(given, _Unwritten):
        return {}
    # Trainer passes an empty state dict when it wants only the configs.
    if not is_in_our_job(model) or (given is not None and not given):
        return select(given)
    own = model.state_dict()
    state = own if given is None else given
    values = {unwrapped(name): value for each in (own, state) for name, value in each.items()}
    with nullcontext() if given is None else _local_prompt_encoder(model, values):
        saved = dict(select(state))

    changed = changed_base_names(model)
    merged = set(adapters.merged_layers(model))
    if twice := [name for name in changed if adapters.layer_of(name) in merged]:
        raise CheckpointError(
            f"{name_some(twice, limit=3)} have trained and now hold a merged adapter, which a load would add a second "
            "time. Call unmerge_adapter before the save"
        )
    # A module to save brings its own statistics.
    shared = [name for name in own if {"modules_to_save", "original_module"}.isdisjoint(name.split("."))]
    statistics = [name for name in shared if name.endswith(adapters.RUNNING_STATISTICS)]
    keys = adapters.AdapterKeys(adapter, adapters.adapter_names(model))
    for name in map(unwrapped, [*changed, *(statistics if had_block(model) else ())]):
        saved.setdefault(keys.of(name), values[name])

    placeholders = [empty_entries(model, each) for each in (own, state, dict(model.named_parameters()))]
    empty = {id(value) for each in placeholders for value in each.values()}
    refuse_empty([key for key, value in saved.items() if id(value) in empty])
    return saved


@contextmanager
def _local_prompt_encoder(model: nn.Module, values: State) -> Iterator[None]:
    """PEFT runs the encoder to save its prompts. Under Trainer rank 0 saves alone, and cannot gather the weights."""
    encoder = model._modules.get("prompt_encoder")
    if encoder is None or not any(map(compat.is_sharded, encoder.parameters())):
        yield
        return
    names = {param: unwrapped(name) for name, param in encoder.named_parameters(prefix="prompt_encoder")}
    refuse_empty(empty_entries(model, {name: values[name] for name in names.values()}))
    model._modules["prompt_encoder"] = replica(encoder, lambda param: values[names[param]].cpu())
    try:
        yield
    finally:
        model._modules["prompt_encoder"] = encoder
