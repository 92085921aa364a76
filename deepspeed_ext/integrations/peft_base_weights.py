"""Marks the base weights that PEFT has changed for good, so that no save takes them for the base model's.

PEFT changes them when it loads an adapter whose file holds base weights, and when it unmerges another adapter than the
one that it merged, as in a restart of ReLoRA.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext, suppress
from itertools import chain
from typing import Any

import torch
from torch import nn

from .. import compat
from ..distributed.collectives import sum_unsigned
from ..model import adapters
from ..model.provenance import is_trained, mark_created, mark_trained
from ..selection.catalog import unwrapped
from ..state.checksums import content_digest
from ..training.job import TrainingJob, job_of

_AS_MERGED = "_deepspeed_ext_as_merged"


def set_adapter_state(
    original: Callable, model: nn.Module, peft_model_state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """PEFT cannot write to the base weights that ``zero.Init`` has sharded, so those are gathered for it."""
    keys = {key.removeprefix(adapters.PEFT_PREFIX) for key in peft_model_state_dict}
    sharded = {
        param: None
        for name, param in _base_parameters(model).items()
        if unwrapped(name).removeprefix(adapters.PEFT_PREFIX) in keys
        and compat.is_sharded(param)
        and not compat.is_inside_gathered_parameters(param)
    }
    with _gathered(list(sharded)) if sharded else nullcontext():
        result = original(model, peft_model_state_dict, *args, **kwargs)
    _mark_loaded(model, result.missing_keys)
    return result


def load_injected_adapter(original: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers reads the file without PEFT. Only its inner loader reports which base weights the file lacked."""
    load = model._load_pretrained_model

    def load_and_mark(*args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        _mark_loaded(model, result[0].missing_keys)
        return result

    model._load_pretrained_model = load_and_mark
    try:
        return original(model, *args, **kwargs)
    finally:
        del model._load_pretrained_model


def merge_adapter(original: Callable, tuner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    before = {layer: set(layer.merged_adapters) for layer in _merged_layers(tuner)}
    result = original(tuner, *args, **kwargs)
    for layer in _merged_layers(tuner):
        for adapter in set(layer.merged_adapters).difference(before.get(layer, ())):
            vars(layer).setdefault(_AS_MERGED, {})[adapter] = _contents(layer, adapter)
    return result


def unmerge_adapter(original: Callable, tuner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Marks the base weights as trained if the adapter has changed since its merge, and otherwise as only rounded.

    One rank may merge alone, so this does not communicate.
    """
    changed = []
    for layer in _merged_layers(tuner):
        as_merged = vars(layer).pop(_AS_MERGED, {})
        if all(as_merged.get(adapter) == _contents(layer, adapter) for adapter in layer.merged_adapters):
            adapters.note_rounding(layer)
        else:
            changed.append(layer.get_base_layer())
    result = original(tuner, *args, **kwargs)
    _mark_changed(tuner, {param for base in changed for param in base.parameters()})
    return result


def share_marks(edited: Collection[Any]) -> None:
    """Shares the marks of weights that a ``modifier_rank`` has merged into, since every rank gets those weights."""
    adapted: dict[TrainingJob, list[str]] = defaultdict(list)
    for param in set(filter(torch.is_tensor, edited)):
        job = job_of(compat.optimizer_of_parameter(param))
        with suppress(KeyError):  # the parameter has left the model
            if job and adapters.layer_of(name := job.state.shard_of(param).name):
                adapted[job].append(name)
    for job, names in adapted.items():
        _share_marks_of(job, sorted(names))


def _share_marks_of(job: TrainingJob, names: list[str]) -> None:
    model = job.engine.module

    def marked_elsewhere(has_mark: Callable[[nn.Module, str], bool]) -> list[str]:
        own = [int(has_mark(model, name)) for name in names]
        votes = zip(names, own, sum_unsigned(job.backend.group, own), strict=True)
        return [name for name, here, anywhere in votes if anywhere and not here]

    _mark_changed(model, {job.index.catalog.tensors[name].param for name in marked_elsewhere(is_trained)})
    for name in marked_elsewhere(adapters.is_rounded):
        adapters.note_rounding(model.get_submodule(name.partition(".base_layer.")[0]))


def _gathered(params: list[nn.Parameter]) -> Any:
    import deepspeed

    return deepspeed.zero.GatheredParameters(params, modifier_rank=0)


def _base_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    of_adapters = set(map(model.get_parameter, adapters.adapter_names(model)))
    return {name: param for name, param in model.named_parameters(remove_duplicate=False) if param not in of_adapters}


def _mark_loaded(model: nn.Module, missing_keys: Collection[str]) -> None:
    loaded = set(map(unwrapped, model.state_dict())) - set(map(unwrapped, missing_keys))
    _mark_changed(model, {param for name, param in _base_parameters(model).items() if unwrapped(name) in loaded})


def _mark_changed(model: nn.Module, params: Collection[nn.Parameter]) -> None:
    """Marks the weights on the model, for a later engine, and tells the live engine too."""
    if not params:
        return
    names = [name for name, param in model.named_parameters(remove_duplicate=False) if param in params]
    mark_created(model, names)
    mark_trained(model, names)
    if job := job_of(compat.optimizer_of(model)):
        job.index.mark_non_base({tensor: tensor.whole for tensor in job.index.catalog if tensor.param in params})


def _merged_layers(tuner: nn.Module) -> Iterator[Any]:
    return (module for module in tuner.modules() if vars(module).get("merged_adapters"))


def _contents(layer: nn.Module, adapter: str) -> dict[str, object]:
    """Returns digests of an adapter's tensors in this layer, and its scaling. Offloaded and FSDP ones are skipped."""
    digests = {
        name: content_digest(tensor)
        for name, tensor in chain(layer.named_parameters(), layer.named_buffers())
        if adapter in name.split(".") and type(tensor.data) is torch.Tensor and not tensor.is_meta
    }
    scaling = vars(layer).get("scaling")
    return {**digests, "scaling": repr(scaling.get(adapter)) if isinstance(scaling, dict) else None}
