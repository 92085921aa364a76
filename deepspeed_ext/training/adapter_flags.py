"""Keeps the selection inside a PEFT adapter while PEFT turns the adapter off and on.

PEFT unfreezes a whole adapter whenever it makes one active, also at the end of every reference pass. So each parameter
remembers the flag that it had while its adapter was last in use. PEFT is not imported; layers are known by attributes.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from .. import compat
from ..model.requires_grad import set_flag
from .job import TrainingJob, job_of

_FLAG = "_deepspeed_ext_flag_in_use"
_INFERENCE = "_deepspeed_ext_inference_mode"


@contextmanager
def keeping_flags(params: Iterable[nn.Parameter]) -> Iterator[None]:
    flags = [(param, param.requires_grad) for param in params]
    try:
        yield
    finally:
        for param, flag in flags:
            set_flag(param, flag)


@contextmanager
def keeping_selection(layer: nn.Module, inference_mode: bool | None = None, may_start: bool = True) -> Iterator[None]:
    """Goes around a call that changes which adapters one of PEFT's layers uses."""
    adapters, job = _adapters_of(layer), job_of(compat.optimizer_of(layer))
    if job is None and not any(_FLAG in vars(param) for params in adapters.values() for param in params):
        yield
        return
    before = _in_use(layer)
    for name in before:
        _remember(adapters[name])
    # Older releases thaw the original of a module to save while no adapter takes its place.
    original = layer._modules.get("original_module")
    with keeping_flags(() if original is None else original.parameters()):
        yield
    if inference_mode is not None:
        vars(layer)[_INFERENCE] = inference_mode
    for name in _in_use(layer):
        frozen = [param for param in adapters[name] if not vars(param).get(_FLAG, True)]
        if frozen and not (may_start and job and _is_meant_to_start(job, name, before)):
            for param in frozen:
                set_flag(param, False)


def note_selection(modules: Iterable[nn.Module]) -> None:
    """An explicit selection also counts for an adapter that is not in use, and before there is an engine."""
    adapters: dict[str, list[nn.Parameter]] = defaultdict(list)
    used = set()
    for layer in modules if "peft" in sys.modules else ():
        for name, params in _adapters_of(layer).items() if layer._modules else ():
            adapters[name] += params
            used |= _in_use(layer)
    for name, params in adapters.items():
        if name in used or any(param.requires_grad for param in params):
            _remember(params)


def remembered_flags(params: Mapping[str, nn.Parameter]) -> dict[str, bool]:
    return {name: vars(param)[_FLAG] for name, param in params.items() if _FLAG in vars(param)}


def restore_remembered_flags(params: Mapping[str, nn.Parameter], flags: Mapping[str, bool]) -> None:
    for name, param in params.items():
        vars(param).pop(_FLAG, None)
        if name in flags:
            vars(param)[_FLAG] = bool(flags[name])


def _is_meant_to_start(job: TrainingJob, adapter: str, before: set[str]) -> bool:
    """A call that names a wholly frozen adapter does ask to train it, unless it only ends a reference pass."""

    def trains(name: str) -> bool:
        return any(name in tensor.name.split(".") for tensor in job.state.active)

    if adapter in before:
        return not trains(adapter)
    own = (tensor.param for tensor in job.index.catalog if adapter in tensor.name.split("."))
    return any(map(trains, before)) and not any(vars(param).get(_FLAG) for param in own)


def _remember(params: list[nn.Parameter]) -> None:
    for param in params:
        vars(param)[_FLAG] = param.requires_grad


def _adapters_of(layer: Any) -> dict[str, list[nn.Parameter]]:
    adapters = defaultdict(list)
    for attribute in vars(layer).get("adapter_layer_names", getattr(type(layer), "adapter_layer_names", ())):
        if attribute in layer._modules:
            for name, param in layer._modules[attribute].named_parameters():
                adapters[name.partition(".")[0]].append(param)
    return adapters


def _in_use(layer: Any) -> set[str]:
    return set() if layer.disable_adapters or vars(layer).get(_INFERENCE) else set(layer.active_adapters)
