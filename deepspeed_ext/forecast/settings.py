"""Reads a config through DeepSpeed's own parser, with stand-ins for what Trainer and the engine would supply."""

from __future__ import annotations

import math
import pkgutil
import traceback
from typing import Any

import torch
from torch import nn

from .. import compat
from ..config.block import BLOCK_KEY, BLOCK_PATH
from ..config.refusals import check_config
from ..errors import ConfigError, DeepSpeedExtError
from ..messages import clip, quote
from ..selection import Catalog
from ..state.placement import step_author, suits_muon

# Each optimizer's class and number of moments. An optimizer reveals its moments only by taking a step on a device.
_OPTIMIZERS = {
    "adam": ("deepspeed.ops.adam:FusedAdam", 2),
    "adamw": ("deepspeed.ops.adam:FusedAdam", 2),
    "lamb": ("deepspeed.ops.lamb:FusedLamb", 2),
    "lion": ("deepspeed.ops.lion:FusedLion", 1),
    "adagrad": ("torch.optim:Adagrad", 1),
    "muon": ("deepspeed.runtime.zero.muon.muon_optimizer:MuonWithAuxAdam", 2),
    "Adafactor": ("torch.optim:Adafactor", 1),
    "SGD": ("torch.optim:SGD", 0),
    **{name: (f"torch.optim:{name}", 2) for name in ("Adamax", "NAdam", "RAdam")},
}


def read_settings(
    model: nn.Module, settings: dict[str, Any], world_size: int, auto_dtype: str
) -> tuple[compat.Config, compat.Precision]:
    """Parses the config and casts the model. Raises if DeepSpeed's parser or our start-up would refuse the config."""
    if not isinstance(zero := settings.get("zero_optimization"), dict) or BLOCK_KEY not in zero:
        raise ConfigError(f"the config needs a {BLOCK_PATH} block")
    if zero.get("stage") == "auto":  # DeepSpeed's parser would take it for 0
        raise ConfigError("the plan depends on zero_optimization.stage; give a number in place of 'auto'")
    try:
        config = compat.parse_config(fill_auto(settings, _trainers_choices(model, auto_dtype)), world_size)
        check_config(config)
        if type(count := config.gradient_accumulation_steps) is not int or count >= 2**63:  # DeepSpeed lets these pass
            raise ConfigError(f"gradient_accumulation_steps is a number of micro-batches, not {quote(count)}")
        return config, compat.cast_as_engine_would(model, config)
    except DeepSpeedExtError:
        raise
    except (AssertionError, ValueError) as error:
        raise ConfigError(f"DeepSpeed refuses the config: {clip(str(error))}") from None
    except Exception as error:  # DeepSpeed has tripped over a value, and only the line that read it names the key
        frames = traceback.extract_tb(error.__traceback__)
        line = next(frame.line for frame in reversed(frames) if "deepspeed" in frame.filename)
        raise ConfigError(f"DeepSpeed refuses the config: {clip(str(error))}, at `{line}`") from None


def stand_in_optimizer(config: compat.Config, model: nn.Module) -> tuple[torch.optim.Optimizer, int]:
    """Returns an optimizer for the update rule to judge, which cannot step, and its number of moments."""
    name = "adamw" if config.optimizer_name is None else config.optimizer_name  # AdamW is Trainer's default
    if name not in _OPTIMIZERS:
        raise ConfigError(f"optimizer.type {quote(name)} has no known size; the known are: {', '.join(_OPTIMIZERS)}")
    (path, moments), options = _OPTIMIZERS[name], config.optimizer_params or {}
    optimizer = object.__new__(pkgutil.resolve_name(path))  # DeepSpeed's constructors would compile their kernels
    groups: list[dict[str, Any]] = [{"params": list(model.parameters())}]
    if name == "muon":
        halves = {tensor.param: suits_muon(tensor) for tensor in Catalog.of(model)}
        groups = [{"params": [p for p in halves if halves[p] == half], "use_muon": half} for half in (True, False)]
    torch.optim.Optimizer.__init__(optimizer, groups, {"lr": 1.0})
    return optimizer, moments + bool(options.get("amsgrad") or (name == "SGD" and options.get("momentum")))


def whole_moments(optimizer: torch.optim.Optimizer, moments: int, shape: tuple[int, ...]) -> int:
    """Counts the elements of state that the optimizer keeps for a tensor that it gets whole."""
    numel, kind = math.prod(shape), step_author(optimizer)
    if kind == "Adafactor" and len(shape) > 1:
        return numel // shape[-1] + numel // shape[-2]
    return numel if kind == "MuonWithAuxAdam" else moments * numel


def _trainers_choices(model: nn.Module, dtype: str) -> dict[str, Any]:
    """Returns the values that Trainer would put in place of "auto", laid out like a config."""
    choices: dict[str, Any] = {dtype: {"enabled": True}, "bfloat16": {"enabled": dtype == "bf16"}}
    if isinstance(width := getattr(getattr(model, "config", None), "hidden_size", None), int):
        choices["zero_optimization"] = {
            "reduce_bucket_size": width**2,
            "stage3_prefetch_bucket_size": int(0.9 * width**2),
            "stage3_param_persistence_threshold": 10 * width,
        }
    return choices


def fill_auto(section: dict[str, Any], choices: dict[str, Any]) -> dict[str, Any]:
    """Replaces each "auto" outside our block by its choice. A key without a choice gets DeepSpeed's default."""
    filled = {}
    for key, value in section.items():
        if isinstance(value, dict) and key != BLOCK_KEY:
            filled[key] = fill_auto(value, choices.get(key, {}))
        elif value != "auto" or key in choices:
            filled[key] = choices[key] if value == "auto" else value
    return filled
