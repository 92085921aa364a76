"""Fits the user's config to the tiny model. What chooses a code path stays, and what is a size or a name does not."""

from __future__ import annotations

import copy
from typing import Any

from ..config.block import BLOCK_KEY, SELECTION_KEYS
from ..errors import ConfigError
from ..forecast.settings import fill_auto, read_settings
from .model import SEQUENCES, WIDTH, TinyModel

# At the default eps, rounding in gradients near zero would grow until it hid a real fault.
ADAM: dict[str, Any] = {"lr": 1e-2, "betas": (0.9, 0.99), "eps": 1e-3, "weight_decay": 0.1}

# They would make the run depend on the step, write files, or need the network or another model.
_LEFT_OUT = (
    "train_batch_size scheduler elasticity autotuning steps_per_print wall_clock_breakdown dump_state flops_profiler "
    "comms_logger tensorboard wandb comet csv_monitor sequence_parallel_size data_parallel_size"
)

# With a real model's sizes, this one would be a single bucket and stay whole.
_SIZES = {
    "reduce_bucket_size": 4 * WIDTH**2,
    "allgather_bucket_size": 4 * WIDTH**2,
    "prefetch_bucket_size": 4 * WIDTH**2,
    "param_persistence_threshold": WIDTH,
    "max_live_parameters": 24 * WIDTH**2,
    "max_reuse_distance": 0,
}


class Settings:
    """Owns the config that all checks start from, and the block's choice of what trains."""

    def __init__(self, given: dict[str, Any]) -> None:
        if not isinstance(given.get("zero_optimization", {}), dict):
            raise ConfigError("zero_optimization is an object")
        auto = {"bf16": {"enabled": True}, "bfloat16": {"enabled": True}, "zero_optimization": {"stage": 3}}
        config = {key: value for key, value in fill_auto(given, auto).items() if key not in _LEFT_OUT.split()}
        config |= {"train_micro_batch_size_per_gpu": SEQUENCES, "gradient_accumulation_steps": 2}
        config.setdefault("zero_optimization", {}).setdefault(BLOCK_KEY, {})
        read_settings(TinyModel(), config, world_size=1, auto_dtype="bf16")  # it refuses what a job's start would
        if "fp16" in config:  # no step may be skipped
            config["fp16"] = {**config["fp16"], "loss_scale": 0, "initial_scale_power": 8, "loss_scale_window": 1000}
        zero = config["zero_optimization"]
        for key, size in _SIZES.items():
            zero.pop(key, None)
            zero[key if key.endswith(("reduce_bucket_size", "allgather_bucket_size")) else f"stage3_{key}"] = size
        block = zero[BLOCK_KEY] = copy.deepcopy(zero[BLOCK_KEY])
        self.selection = {key: value for key in SELECTION_KEYS if (value := block.pop(key, None)) is not None}
        if (schedule := self.selection.get("schedule")) and schedule["type"].strip().lower() != "stages":
            schedule["every"] = 2
        block.pop("lr_scale", None)
        block.get("checkpoint", {}).pop("frozen_dtype", None)  # it would round the weights that are compared
        self._config = config
        self._choose_optimizer()

    @property
    def stage(self) -> int:
        return self._config["zero_optimization"].get("stage", 0)

    def config(self, block: dict[str, Any] | None = None, **zero: Any) -> dict[str, Any]:
        """A copy, with these further keys in the block and beside it."""
        config = copy.deepcopy(self._config)
        config["zero_optimization"] |= zero
        config["zero_optimization"][BLOCK_KEY] |= block or {}
        return config

    def _choose_optimizer(self) -> None:
        """Sets ``is_adamw``, which says whether PyTorch's AdamW makes the same update."""
        offload = self._config["zero_optimization"].get("offload_optimizer") or {}
        is_on_device = offload.get("device", "none") == "none"
        as_trainer_would: dict[str, Any] = {"type": "AdamW", "params": {"torch_adam": is_on_device}}
        optimizer = self._config["optimizer"] = self._config.get("optimizer") or as_trainer_would
        params = optimizer["params"] = {**optimizer.get("params", {}), "lr": ADAM["lr"]}
        self.is_adamw = optimizer["type"].lower() in ("adam", "adamw") and not params.get("amsgrad")
        if self.is_adamw:
            optimizer["type"], optimizer["params"] = "AdamW", params | ADAM
            optimizer["params"].pop("adam_w_mode", None)
