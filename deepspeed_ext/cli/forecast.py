"""What a config will train and what that will cost, worked out from shapes alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from deepspeed.runtime.keep_in_fp32 import KEEP_IN_FP32_AUTO, keep_in_fp32_pattern, tensors_to_keep_in_fp32
from torch import nn

from deepspeed_ext.config import BLOCK_KEY, BLOCK_PATH, parse_block
from deepspeed_ext.errors import ConfigError, SelectionError
from deepspeed_ext.schedules import Phase, bind
from deepspeed_ext.selection import Catalog, Rows, RowsByName, subtract, unite
from deepspeed_ext.switching.row_restrictions import Marks
from deepspeed_ext.switching.startup import configured_selection

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MOMENTS = {"adam": 2, "adamw": 2, "adamax": 2, "nadam": 2, "radam": 2, "lamb": 2, "lion": 1, "adagrad": 1, "sgd": 0}


@dataclass(frozen=True)
class Cost:
    """Bytes on the fullest rank."""

    weights: int
    gradients: int
    optimizer: int
    """Masters and moments, with those that are kept for a thaw."""
    parked: int = 0
    """Masters and moments in host memory under ``on_freeze="offload"``."""


class Forecast:
    def __init__(self, model: nn.Module, config: Mapping[str, Any], world_size: int, auto_dtype: str) -> None:
        """``auto_dtype`` is what Trainer will choose where the config says "auto"."""
        zero = _section(config, "zero_optimization")
        if BLOCK_KEY not in zero or zero.get("stage") != 3:
            raise ConfigError(f"the config needs zero_optimization.stage 3 and a {BLOCK_PATH} block")
        self.block = parse_block(zero[BLOCK_KEY])
        self.catalog = Catalog.of(model)
        self.everything = Marks(model, self.catalog, dict(model.named_parameters())).read()
        source = self.block.schedule
        self.schedule = None if source is None else bind(source, model, self.catalog, self.everything)
        selected = configured_selection(self.block, self.catalog)
        self._fixed = self.everything if selected is None else selected
        if not self._fixed:
            raise SelectionError("the config selects nothing to train")
        self.dtype = _dtype(config, auto_dtype)
        self._world_size = world_size
        self._offloads = _section(zero, "offload_optimizer").get("device", "none") != "none"
        size = zero.get("sub_group_size")
        self._sub_group_size = size if isinstance(size, int | float) else 1e9
        self._read_sizes(model, config)

    def timeline(self, steps: int) -> Iterator[tuple[range, Phase]]:
        """The phases of the first ``steps`` steps."""
        if self.schedule is None:
            yield range(steps), Phase("the whole run", self._fixed)
            return
        starts = [*self.schedule.starts(steps), steps]
        yield from ((range(start, stop), self.schedule.at(start)) for start, stop in pairwise(starts))

    def elements(self, selected: RowsByName) -> int:
        return sum(len(rows) * self.catalog.tensors[name].row_size for name, rows in selected.items())

    def peak(self, steps: int) -> Cost:
        """The most of each kind over the first ``steps`` steps."""
        costs, trained = [], RowsByName()
        for _, phase in self.timeline(steps):
            if self.block.on_freeze != "drop":
                trained = unite(trained, phase.selected)
            costs.append(self.cost(phase.selected, subtract(trained, phase.selected)))
        return Cost(*map(max, zip(*map(astuple, costs), strict=True)))

    def cost(self, selected: RowsByName, frozen_with_state: RowsByName) -> Cost:
        active, frozen = self._held(selected), self._held(frozen_with_state)
        gradients = sum(self._shard_size(name) * self._gradient_size[name] for name in selected)
        if self._offloads:
            # The step's buffer for the largest cohort, which under offload is not freed in between.
            largest = max(map(self._shard_size, selected))
            gradients += int(min(active.max(), self._sub_group_size + largest)) * self._master_size
        parks = self.block.on_freeze == "offload"
        return Cost(
            weights=self._weight_bytes,
            gradients=gradients,
            optimizer=int((active if parks else active + frozen).max()) * self._state_size,
            parked=int(frozen.max()) * self._state_size if parks else 0,
        )

    def _read_sizes(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        dtype, types = DTYPES[self.dtype], _section(config, "data_types")
        setting = types.get("keep_in_fp32_modules", KEEP_IN_FP32_AUTO)
        pattern = None if self.dtype == "fp32" else keep_in_fp32_pattern(model, setting, dtype)
        if _section(_section(config, "zero_optimization"), "offload_param").get("device", "none") != "none":
            pattern = None  # DeepSpeed offloads parameters in one dtype
        kept = {id(tensor) for _, tensor, _ in tensors_to_keep_in_fp32(model, pattern)} if pattern else set()
        accumulation = DTYPES.get(str(types.get("grad_accum_dtype")), dtype)
        self._weight_bytes, self._gradient_size = 0, {}
        for name, param in model.named_parameters():
            in_fp32 = id(param) in kept
            self._weight_bytes += self._shard_size(name) * (4 if in_fp32 else dtype.itemsize)
            self._gradient_size[name] = 4 if in_fp32 else accumulation.itemsize
        precision = _section(config, self.dtype)
        self._master_size = 2 if precision.get(f"{self.dtype}_master_weights_and_grads") else 4
        self._state_size = self._master_size + _moments(config) * (2 if precision.get("bf16_optimizer_states") else 4)

    def _shard_size(self, name: str) -> int:
        return -(-math.prod(self.catalog.tensors[name].shape) // self._world_size)

    def _held(self, selected: RowsByName) -> np.ndarray:
        """Selected elements on each rank."""
        held = np.zeros(self._world_size, dtype=np.int64)
        for name, rows in selected.items():
            borders = np.arange(self._world_size + 1) * self._shard_size(name)
            held += np.diff(_elements_below(rows, self.catalog.tensors[name].row_size, borders))
        return held


def _elements_below(rows: Rows, row_size: int, places: np.ndarray) -> np.ndarray:
    edges = np.array(rows.edges) * row_size
    inside = np.diff(edges, prepend=edges[0]) * (np.arange(len(edges)) % 2)
    return np.interp(places, edges, inside.cumsum()).round().astype(np.int64)


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, Mapping):
        raise ConfigError(f"{key} must be an object, and it is {section!r:.80}")
    return section


def _dtype(config: Mapping[str, Any], auto_dtype: str) -> str:
    enabled = {name: _section(config, name).get("enabled") for name in ("bf16", "fp16")}
    enabled["bf16"] = enabled["bf16"] or _section(config, "bfloat16").get("enabled")  # its older spelling
    for name, value in enabled.items():
        if value and (value != "auto" or name == auto_dtype):
            return name
    return "fp32"


def _moments(config: Mapping[str, Any]) -> int:
    """With no optimizer in the config, Trainer's AdamW is assumed."""
    optimizer = _section(config, "optimizer")
    kind, params = str(optimizer.get("type", "adamw")).lower(), _section(optimizer, "params")
    if kind not in _MOMENTS:
        raise ConfigError(f"the state of optimizer {kind!r} has no known size; these have: {', '.join(_MOMENTS)}")
    return _MOMENTS[kind] + bool(params.get("amsgrad") or (kind == "sgd" and params.get("momentum")))
