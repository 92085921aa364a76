"""Finds out whether an optimizer can step with saved state, by stepping a copy of it on a few made-up elements.

The class name is not enough: several libraries have an ``AdamW``, and an option can change the state that one keeps.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ...errors import name_some
from ...state.inner_optimizer import blank_copy, nested_optimizers, state_of
from ...state.optimizer_traits import is_known
from ..storage.reader import SavedState

_FEW = 8

# A copy of these would share C++ state with the original and free it, so their moments are listed instead.
_NATIVE = {
    "DeepSpeedCPUAdam": ("exp_avg", "exp_avg_sq"),
    "DeepSpeedCPULion": ("exp_avg",),
    "DeepSpeedCPUAdagrad": ("exp_avg_sq",),
}

_Layout = dict[str, str]
"""The kind of value that an optimizer's state has under each key."""

_FLOATS, _INTEGERS, _OTHER = "a float for each element", "an integer for each element", "another value"


class Sample(NamedTuple):
    """The saved state of one cohort, as it would be on this rank."""

    group: int
    size: int
    state: SavedState


class StepTrial:
    """Steps copies of an optimizer. It changes neither the original nor the random generators."""

    def __init__(
        self, optimizer: Optimizer, shared: Iterable[object], like: torch.Tensor, restore: Callable[[Optimizer], None]
    ) -> None:
        """Copies share the ``shared`` objects, and ``restore`` sets their options. ``like`` has a master's type."""
        self._optimizer, self._shared, self._like, self._restore = optimizer, list(shared), like, restore

    def problem(self, samples: Iterable[Sample], group_count: int) -> str | None:
        """Returns why the optimizer cannot use these states, or None if it can or if no trial is possible."""
        # Every rank makes this one step whatever it holds, in case the optimizer communicates.
        usual = self._step(dict.fromkeys(range(group_count), _FEW))
        judged = set()
        for sample in sorted(samples, key=lambda sample: sample.size):
            saved = _saved_layout(sample.state)
            if usual is None or not saved or (key := (sample.group, *saved.items())) in judged:
                continue
            judged.add(key)
            if not usual[sample.group].items() <= saved.items() and (problem := self._look_closer(sample, saved)):
                return problem
        return None

    def _look_closer(self, sample: Sample, saved: _Layout) -> str | None:
        """Tries a state that differs from a fresh one. The layout may depend on the size, or grow in later steps."""
        sizes = {sample.group: _FEW if is_known(self._optimizer) else sample.size}
        own = (self._step(sizes) or {}).get(sample.group, {})
        for key in sorted(own.keys() & saved.keys()):
            if own[key] != saved[key] and sample.size > 1:
                return f"has {saved[key]} as {key}, where this optimizer keeps {own[key]}"
        missing = [key for key in own if key not in saved]
        moments = {key for key, kind in own.items() if kind != _OTHER}
        is_foreign = bool(moments and sample.state.moments) and moments.isdisjoint(saved)
        if missing and (is_foreign or is_known(self._optimizer) or self._step(sizes, sample.state) is None):
            return f"has {name_some(saved)}, and this optimizer needs {name_some(missing)}"
        return None

    def _step(self, sizes: Mapping[int, int], state: SavedState | None = None) -> dict[int, _Layout] | None:
        """Steps one parameter in each of these groups. Returns the layouts afterwards, or None if the step fails."""
        if any(hasattr(part, "__del__") for part in nested_optimizers(self._optimizer).values()):
            keys = _NATIVE.get(type(self._optimizer).step.__qualname__.partition(".")[0])
            return None if keys is None else {group: dict.fromkeys(keys, _FLOATS) | {"step": _OTHER} for group in sizes}
        try:
            trial = blank_copy(self._optimizer, self._shared)
        except Exception:  # the optimizer holds something that cannot be copied
            return None
        self._restore(trial)
        params = {group: nn.Parameter(self._like.new_ones(size)) for group, size in sizes.items()}
        try:
            for group, param in params.items():
                param.grad = torch.ones_like(param)
                trial.param_groups[group]["params"] = [param]
                if state is not None:
                    moments = {key: torch.ones_like(param, dtype=dtype) for key, dtype in state.moments.items()}
                    state_of(trial, param).update(copy.deepcopy(state.other), **moments)
            with torch.random.fork_rng([self._like.device] if self._like.is_cuda else []), torch.no_grad():
                trial.step()
        except Exception:
            return None
        return {group: _layout(state_of(trial, param), param) for group, param in params.items()}


def _layout(state: Mapping[str, Any], param: torch.Tensor) -> _Layout:
    moments = {
        key: value.dtype for key, value in state.items() if torch.is_tensor(value) and value.shape == param.shape
    }
    return _saved_layout(SavedState(moments, dict(state)))


def _saved_layout(state: SavedState) -> _Layout:
    others = {key: _OTHER for key, value in state.other.items() if value is not None}
    return others | {key: _FLOATS if dtype.is_floating_point else _INTEGERS for key, dtype in state.moments.items()}
