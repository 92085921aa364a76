"""Finds out whether an optimizer can step with saved state, by stepping a copy of it on a few made-up elements.

The class name is not enough: several libraries have an ``AdamW``, and an option can change the state that one keeps.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ...errors import name_some
from ...selection import Part, TensorInfo
from ...state.cohort import seen_shape
from ...state.inner_optimizer import blank_copy, nested_optimizers, state_of
from ...state.nested import map_arrays
from ...state.one_process import as_one_process
from ...state.optimizer_traits import is_known
from ...state.placement import Placement, step_author
from ...state.update_rule import UpdateRule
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

_Shapes = dict[str, torch.Size | None]
"""The shape of each tensor in an optimizer's state, and None for each other value."""

_FLOATS, _INTEGERS, _OTHER = "a float for each element", "an integer for each element", "another value"


class Sample(NamedTuple):
    """The saved state of one cohort, as it would be on this rank."""

    group: int
    size: int
    state: SavedState


class WholeSample(NamedTuple):
    """The saved state of a tensor that the optimizer gets whole."""

    group: int
    tensor: TensorInfo
    part: Part
    state: Mapping[str, Any]


class StepTrial:
    """Steps copies of an optimizer. It changes neither the original nor the random generators."""

    def __init__(
        self, rule: UpdateRule, shared: Iterable[object], like: torch.Tensor, restore: Callable[[Optimizer], None]
    ) -> None:
        """Copies share the ``shared`` objects, and ``restore`` sets their options. ``like`` has a master's type."""
        self._optimizer, self._shared, self._like, self._restore = rule.optimizer, list(shared), like, restore
        self._initial, self._placement = rule.initial, rule.placement
        self._fresh: dict[Hashable, _Shapes | None] = {}

    def problem(self, samples: Iterable[Sample], groups: Iterable[int]) -> str | None:
        """Returns why the optimizer cannot use these states, or None if it can or if no trial is possible.

        ``groups`` are the param groups that have flat shards.
        """
        # Every rank makes this one step whatever it holds, in case the optimizer communicates.
        usual = self._step(dict.fromkeys(groups, _FEW))
        judged = set()
        for sample in sorted(samples, key=lambda sample: sample.size):
            saved = _saved_layout(sample.state)
            if usual is None or not saved or (key := (sample.group, *saved.items())) in judged:
                continue
            judged.add(key)
            if not usual[sample.group].items() <= saved.items() and (problem := self._look_closer(sample, saved)):
                return problem
        return None

    def fresh_shapes(self, sample: WholeSample) -> _Shapes | None:
        """What the optimizer's state for such a tensor is like after a first step, or None if no trial is possible."""
        if step_author(self._optimizer) == "MuonWithAuxAdam" and is_known(self._optimizer):  # its Adam may be native
            return {"momentum_buffer": torch.Size(seen_shape(sample.part))}
        initial = self._initial_state(sample)
        key = (sample.group, seen_shape(sample.part), *(item for item in initial.items() if isinstance(item[1], bool)))
        if key not in self._fresh:
            self._fresh[key] = self._step_whole(sample, initial)
        return self._fresh[key]

    def problem_with_whole(self, samples: Iterable[WholeSample]) -> str | None:
        """As ``problem``, with one trial for each kind of state."""
        kinds = {(own.group, seen_shape(own.part), *_shapes(own.state).items()): own for own in samples if own.state}
        return next(filter(None, map(self._problem_with, kinds.values())), None)

    def _problem_with(self, sample: WholeSample) -> str | None:
        saved, own = _shapes(sample.state), self.fresh_shapes(sample)
        if own is None:  # the saved options may be another optimizer's
            own = self._step_whole(sample, self._initial_state(sample), restores=False)
        if own is None or own.items() <= saved.items():
            return None
        arrays = {key for key, shape in own.items() if shape}
        is_foreign = bool(arrays) and any(saved.values()) and arrays.isdisjoint(saved)
        # State may change its form as a run goes on, so it is tried itself, if a tensor can be stepped alone.
        state = map_arrays(copy.deepcopy(dict(sample.state)), lambda array: array.to(self._like.device))
        if is_foreign or (self._placement is Placement.OWNER and self._step_whole(sample, state) is None):
            return f"has {_describe(saved)}, and this optimizer needs {_describe(own)}"
        return None

    def _initial_state(self, sample: WholeSample) -> dict[str, Any]:
        return (
            self._initial.of(sample.tensor, sample.part, self._like.new_ones(seen_shape(sample.part)))
            if self._initial
            else {}
        )

    def _step_whole(self, sample: WholeSample, state: Mapping[str, Any], restores: bool = True) -> _Shapes | None:
        param = nn.Parameter(self._like.new_ones(seen_shape(sample.part)))
        stepped = self._step_copy({sample.group: param}, state, restores)
        return None if stepped is None else _shapes(stepped[sample.group])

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
        if keys := _NATIVE.get(step_author(self._optimizer)):
            return {group: dict.fromkeys(keys, _FLOATS) | {"step": _OTHER} for group in sizes}
        params = {group: nn.Parameter(self._like.new_ones(size)) for group, size in sizes.items()}
        entries = {}
        if state is not None:
            (param,) = params.values()
            moments = {key: torch.ones_like(param, dtype=dtype) for key, dtype in state.moments.items()}
            entries = copy.deepcopy(state.other) | moments
        stepped = self._step_copy(params, entries)
        return None if stepped is None else {group: _layout(own, params[group]) for group, own in stepped.items()}

    def _step_copy(
        self, params: Mapping[int, nn.Parameter], state: Mapping[str, Any], restores: bool = True
    ) -> dict[int, Mapping[str, Any]] | None:
        """Each group gets its parameter, with this state. Returns the states after a step, or None if that fails."""
        if any(hasattr(part, "__del__") for part in nested_optimizers(self._optimizer).values()):
            return None
        try:
            trial = blank_copy(self._optimizer, self._shared)
        except Exception:  # the optimizer holds something that cannot be copied
            return None
        if restores:
            self._restore(trial)
        try:
            for group, param in params.items():
                param.grad = torch.ones_like(param)
                trial.param_groups[group]["params"] = [param]
                state_of(trial, param).update(state)
            with (
                torch.random.fork_rng([self._like.device] if self._like.is_cuda else []),
                torch.no_grad(),
                # A step such as Muon's would be compiled for made-up tensors, on ranks that may never step them.
                torch.compiler.set_stance("force_eager"),
                as_one_process(trial),
            ):
                trial.step()
        except Exception:
            return None
        return {group: state_of(trial, param) for group, param in params.items()}


def _layout(state: Mapping[str, Any], param: torch.Tensor) -> _Layout:
    moments = {
        key: value.dtype for key, value in state.items() if torch.is_tensor(value) and value.shape == param.shape
    }
    return _saved_layout(SavedState(moments, dict(state)))


def _saved_layout(state: SavedState) -> _Layout:
    others = {key: _OTHER for key, value in state.other.items() if value is not None}
    return others | {key: _FLOATS if dtype.is_floating_point else _INTEGERS for key, dtype in state.moments.items()}


def _shapes(state: Mapping[str, Any]) -> _Shapes:
    return {key: value.shape if torch.is_tensor(value) else None for key, value in state.items()}


def _describe(shapes: _Shapes) -> str:
    return name_some(f"{key} {list(shape)}" if shape else key for key, shape in shapes.items())
