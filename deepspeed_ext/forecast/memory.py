"""Works out what a config will train and how much memory that will take, from shapes alone."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ..compat import Config, kept_in_fp32, parse_config
from ..config.block import BLOCK_KEY, BLOCK_PATH, parse_block
from ..config.refusals import check_config
from ..distributed.shard_math import shard_size
from ..errors import ConfigError, DeepSpeedExtError, SelectionError, UnsupportedError
from ..messages import clip, quote
from ..model.restrictions import RecordedSelection
from ..schedules import Importance, Phase, bind
from ..selection import (
    Catalog,
    Factors,
    Part,
    Selected,
    TensorInfo,
    describe,
    elements,
    subtract,
    unite,
)
from ..state.gradient_slots import is_packed, sent_part
from ..switching.startup import configured_selection

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MOMENTS = {"adam": 2, "adamw": 2, "adamax": 2, "nadam": 2, "radam": 2, "lamb": 2, "lion": 1, "adagrad": 1, "sgd": 0}


@dataclass(frozen=True)
class Cost:
    """The bytes of each kind on the rank that holds the most."""

    weights: int
    gradients: int
    optimizer: int
    """Masters and moments, including those kept for frozen rows under ``on_freeze="keep"``."""
    parked: int = 0
    """Masters and moments in host memory under ``on_freeze="offload"``."""


class Forecast:
    """Holds a config's selection or schedule for one model, and the bytes that each element of state takes."""

    def __init__(self, model: nn.Module, config: Mapping[str, Any], world_size: int, auto_dtype: str) -> None:
        """``auto_dtype`` is what Trainer will choose where the config says "auto"."""
        _check_deepspeed_keys(config)
        zero = _section(config, "zero_optimization")
        if BLOCK_KEY not in zero:
            raise ConfigError(f"the config needs a {BLOCK_PATH} block")
        self.stage: int = zero.get("stage", 0)
        self.block = parse_block(zero[BLOCK_KEY])
        self.parsed = _parse_as_initialize_would(config, getattr(getattr(model, "config", None), "hidden_size", None))
        self.micro_batches = _micro_batches(config, self.parsed, world_size)
        self.catalog = Catalog.of(model)
        self.everything = RecordedSelection(model, self.catalog).read()
        source = self.block.schedule
        self._is_lamb = str(_section(config, "optimizer").get("type")).lower() == "lamb"
        self.schedule = (
            None if source is None else bind(source, model, self.catalog, self.everything, can_split=not self._is_lamb)
        )
        selected = configured_selection(self.block, self.catalog)
        self._fixed = self.everything if selected is None else selected
        if not self._fixed:
            raise SelectionError("the config selects nothing to train")
        self._check_optimizer()
        Factors(self.block.lr_scale, self.catalog)
        self.dtype = _dtype(config, auto_dtype)
        self.world_size = world_size
        self._offloads = _section(zero, "offload_optimizer").get("device", "none") != "none"
        self._read_sizes(model, config)

    def timeline(self, steps: int) -> Iterator[tuple[range, Phase]]:
        """Yields the phases of the first ``steps`` steps."""
        if self.schedule is None:
            yield range(steps), Phase("the whole run", self._fixed)
        else:
            yield from self.schedule.preview(steps)

    @property
    def depends_on_gradients(self) -> bool:
        """If so, the timeline is an example, and the peak is a bound for every draw."""
        return isinstance(self.schedule, Importance)

    def elements(self, selected: Selected) -> int:
        return elements(selected)

    def peak(self, steps: int) -> Cost:
        """Returns the peak of each kind of memory over the first ``steps`` steps."""
        if isinstance(self.schedule, Importance):
            return self._worst_case(self.schedule)
        costs, trained = [], Selected()
        for _, phase in self.timeline(steps):
            if self.block.on_switch != "drop":
                trained = unite(trained, phase.selected)
            costs.append(self.cost(phase.selected, subtract(trained, phase.selected)))
        return Cost(*map(max, zip(*map(astuple, costs), strict=True)))

    def cost(self, selected: Selected, frozen_with_state: Selected) -> Cost:
        active, frozen = self._held(selected), self._held(frozen_with_state)
        slots = (self._slot_sizes(tensor, part) * self._gradient_size[tensor] for tensor, part in selected.items())
        gradients = sum(slots, np.zeros_like(active))
        gradients += sum(self._local_gradient_bytes(tensor, part) for tensor, part in selected.items())
        if self._offloads:
            gradients += active * self._master_size  # the packed copy that the host's optimizer reads
        parks = self.block.on_switch == "offload"
        return Cost(
            weights=self._weight_bytes,
            gradients=int(np.max(gradients)),
            optimizer=int((active if parks else active + frozen).max()) * self._state_size,
            parked=int(frozen.max()) * self._state_size if parks else 0,
        )

    def sent_elements(self, tensor: TensorInfo, part: Part) -> int:
        """The size of the gradient that a rank reduces: the rows if they are packed, and otherwise the tensor."""
        return sent_part(part).numel

    def saved_state_size(self, tensor: TensorInfo) -> int:
        """The bytes of optimizer state in a checkpoint for each element. A master in its weight's dtype takes none."""
        return self._state_size - self._master_size * (self._master_size == self.element_size[tensor])

    def _worst_case(self, schedule: Importance) -> Cost:
        """Fills the budget with the tensors that cost the most bytes for each element, and a part of the last one."""
        reach = dict(schedule.always)
        least: dict[TensorInfo, int] = {}  # the fewest elements of the budget that a tensor takes if any of it is drawn
        for block in schedule.candidates:
            for tensor, part in subtract(block.selected, schedule.always).items():
                reach[tensor] = part | reach.get(tensor)
                least[tensor] = min(self.elements({tensor: part}), least.get(tensor, schedule.room))
        costs = {tensor: self.cost({tensor: reach[tensor]}, {}) for tensor in least}
        fixed, everything = self.cost(schedule.always, {}), self.cost({}, reach)

        def bound(kind: str) -> int:
            total, room = getattr(fixed, kind), schedule.room
            for tensor in sorted(costs, key=lambda tensor: -getattr(costs[tensor], kind) / least[tensor]):
                taken = min(room, least[tensor])
                total, room = total + getattr(costs[tensor], kind) * taken // least[tensor], room - taken
            return total

        # Sooner or later every block has trained, and its state stays unless it is dropped.
        optimizer = everything.optimizer if self.block.on_switch == "keep" else bound("optimizer")
        return Cost(fixed.weights, bound("gradients"), optimizer, everything.parked)

    def _local_gradient_bytes(self, tensor: TensorInfo, part: Part) -> int:
        """At stages 0 and 1 every rank adds up a window's gradients itself."""
        if self.stage == 0:
            return tensor.numel * self.element_size[tensor]
        if self.stage == 1 and self.micro_batches > 1:
            return self.sent_elements(tensor, part) * self._gradient_size[tensor]
        return 0

    def _check_optimizer(self) -> None:
        if self._is_lamb:
            if self.block.lr_scale or self.block.thaw_warmup_steps:
                raise UnsupportedError(
                    "lr_scale and thaw_warmup_steps need an optimizer such as AdamW or SGD, not LAMB"
                )
            for selected in [part.selected for part in self.schedule.parts()] if self.schedule else [self._fixed]:
                if partial := {tensor: part for tensor, part in selected.items() if not part.is_whole}:
                    raise UnsupportedError(
                        f"training rows ({describe(partial)}) needs an optimizer that updates each "
                        "element on its own, such as AdamW or SGD, and LAMB does not"
                    )

    def _read_sizes(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        dtype, types = DTYPES[self.dtype], _section(config, "data_types")
        # DeepSpeed keeps modules in fp32 only at stage 3, and offloads parameters in one dtype.
        offloaded = _section(_section(config, "zero_optimization"), "offload_param").get("device", "none") != "none"
        setting = types.get("keep_in_fp32_modules", "auto")
        kept = set() if offloaded or self.dtype == "fp32" or self.stage < 3 else kept_in_fp32(model, setting, dtype)
        accumulation = DTYPES.get(str(types.get("grad_accum_dtype")), dtype)
        self._weight_bytes, self._gradient_size, self.element_size = 0, {}, {}
        for tensor in self.catalog:
            param = tensor.param
            in_fp32 = param in kept
            self.element_size[tensor] = 4 if in_fp32 else dtype.itemsize
            stored = self._shard_size(tensor) if self.stage == 3 else param.numel()
            self._weight_bytes += stored * self.element_size[tensor]
            self._gradient_size[tensor] = 4 if in_fp32 else accumulation.itemsize
        precision = _section(config, self.dtype)
        self._master_size = 2 if precision.get(f"{self.dtype}_master_weights_and_grads") else 4
        self._state_size = self._master_size + _moments(config) * (2 if precision.get("bf16_optimizer_states") else 4)

    def _shard_size(self, tensor: TensorInfo) -> int:
        return shard_size(tensor.numel, self.world_size)

    def _slot_sizes(self, tensor: TensorInfo, part: Part) -> np.ndarray | int:
        return self._held({tensor: part}) if is_packed(part) else self._shard_size(tensor)

    def _held(self, selected: Selected) -> np.ndarray:
        """Counts the selected elements on each rank."""
        held = np.zeros(self.world_size, dtype=np.int64)
        for tensor, part in selected.items():
            borders = np.arange(self.world_size + 1) * self._shard_size(tensor)
            held += np.diff(part.count_before(borders.tolist()))
        return held


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, Mapping):
        raise ConfigError(f"{key} must be an object, and it is {section!r:.80}")
    return section


def _parse_as_initialize_would(config: Mapping[str, Any], width: object) -> Config:
    """Let DeepSpeed parse the config, and refuse what we refuse.

    For "auto", the buckets get the sizes that Trainer would give a model of this width, and the rest their defaults.
    """

    def without_auto(section: Mapping[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in section.items() if value != "auto"}
        return {k: without_auto(v) if isinstance(v, Mapping) and k != BLOCK_KEY else v for k, v in given.items()}

    try:
        settings: dict[str, Any] = without_auto(config) | {"train_micro_batch_size_per_gpu": 1}
        if isinstance(width, int):
            sizes = {"reduce_bucket_size": width**2, "stage3_prefetch_bucket_size": int(0.9 * width**2)}
            for key, size in (sizes | {"stage3_param_persistence_threshold": 10 * width}).items():
                if config["zero_optimization"].get(key) == "auto":
                    settings["zero_optimization"][key] = size
        settings.pop("train_batch_size", None)  # it fits the job's world size, and this process is alone
        parsed = parse_config(settings)
    except DeepSpeedExtError:
        raise
    except Exception as error:  # DeepSpeed checks with assertions and with pydantic
        raise ConfigError(f"DeepSpeed refuses the config: {clip(str(error))}") from None
    check_config(parsed)
    return parsed


def _micro_batches(config: Mapping[str, Any], parsed: Config, world_size: int) -> int:
    total, each = config.get("train_batch_size"), config.get("train_micro_batch_size_per_gpu")
    if "gradient_accumulation_steps" not in config and isinstance(total, int) and isinstance(each, int) and each > 0:
        return max(total // (each * world_size), 1)
    return parsed.gradient_accumulation_steps


def _check_deepspeed_keys(config: Mapping[str, Any]) -> None:
    """Check the keys that a forecast computes with. DeepSpeed would coerce some of these, and pass over others."""

    def setting(section: str, key: str, default: Any) -> Any:
        return config[section].get(key, default) if isinstance(config.get(section), dict) else default

    if type(stage := setting("zero_optimization", "stage", 0)) is not int or not 0 <= stage <= 3:
        raise ConfigError(f"zero_optimization.stage must be a number from 0 to 3, not {quote(stage)}")
    for section in ("bf16", "bfloat16", "fp16"):
        if (enabled := setting(section, "enabled", False)) not in (True, False, "auto"):
            raise ConfigError(f"{section}.enabled is true, false or 'auto', not {quote(enabled)}")
    if not isinstance(kind := setting("optimizer", "type", ""), str) or len(kind) > 100:
        raise ConfigError(f"optimizer.type is the name of an optimizer, not {quote(kind)}")
    size = setting("zero_optimization", "sub_group_size", 0)
    if isinstance(size, int | float) and not 0 <= size < 2**63:
        raise ConfigError(f"zero_optimization.sub_group_size is a number of elements, not {quote(size)}")
    names = setting("data_types", "keep_in_fp32_modules", "auto")
    if names != "auto" and not (isinstance(names, list) and all(map(_is_name_pattern, names))):
        raise ConfigError(f"data_types.keep_in_fp32_modules is 'auto' or a list of name patterns, not {quote(names)}")


def _is_name_pattern(name: object) -> bool:
    try:
        return isinstance(name, str) and bool(re.compile(name.replace("*", ".*")))
    except (re.error, ValueError, OverflowError, RecursionError):
        return False


def _dtype(config: Mapping[str, Any], auto_dtype: str) -> str:
    enabled = {name: _section(config, name).get("enabled") for name in ("bf16", "fp16")}
    enabled["bf16"] = enabled["bf16"] or _section(config, "bfloat16").get("enabled")  # its older spelling
    for name, value in enabled.items():
        if value and (value != "auto" or name == auto_dtype):
            return name
    return "fp32"


def _moments(config: Mapping[str, Any]) -> int:
    """Counts the optimizer's moments. With no optimizer in the config, Trainer's AdamW is assumed."""
    optimizer = _section(config, "optimizer")
    kind, params = str(optimizer.get("type", "adamw")).lower(), _section(optimizer, "params")
    if kind not in _MOMENTS:
        raise ConfigError(
            f"the state of optimizer {kind!r} has no known size; the known ones are: {', '.join(_MOMENTS)}"
        )
    return _MOMENTS[kind] + bool(params.get("amsgrad") or (kind == "sgd" and params.get("momentum")))
