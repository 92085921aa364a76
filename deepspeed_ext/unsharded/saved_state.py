"""Checks and completes the state dict that a model's own ``save_pretrained`` is about to write."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from .. import compat
from ..config.given import asks_for_block, is_given
from ..errors import CheckpointError, name_some
from ..model import adapters
from ..model.pending_requests import find_request
from ..model.provenance import changed_names, had_block, mark_trained
from ..selection.catalog import unwrapped
from ..training.job import job_of
from .replica import replica

State = Mapping[str, Any]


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


def changed_base_names(model: Any) -> list[str]:
    """Names the parameters of the model under the adapters that loading the base model would not bring back."""
    if not had_block(model):
        return []
    params = dict(model.named_parameters(remove_duplicate=False))
    non_base = None
    if job := job_of(compat.optimizer_of(model)):
        ever, reached = ({tensor.param for tensor in own} for own in (job.index.history.by_tensor, job.index.non_base))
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


def adapter_state(
    model: nn.Module, adapter: str, given: State | None, select: Callable[[State | None], State]
) -> State:
    """Returns the tensors that PEFT's ``select`` takes from the state dict, and the base weights that changed."""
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
    # One of PEFT's modules_to_save is saved with its own statistics.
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
    """Swaps in an unsharded prompt encoder. PEFT runs it in a save, which under Trainer rank 0 makes alone."""
    encoder = dict(model._modules.items()).get("prompt_encoder")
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
