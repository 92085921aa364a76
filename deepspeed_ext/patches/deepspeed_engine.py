"""Our changes to DeepSpeed. Each does nothing for a config without the block."""

from __future__ import annotations

import pkgutil
import reprlib
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime import config as runtime_config
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero import stage3
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from .. import refusals as support
from ..checkpoint.adapters import adapter_names
from ..checkpoint.directory import holds_our_format
from ..config import BLOCK_KEY, BLOCK_PATH, ExtConfig, parse_block
from ..errors import CheckpointError, ConfigError, DeepSpeedExtError, name_some
from ..state.shard import set_flag
from ..switching.row_restrictions import find_request, restricted_names
from ..switching.startup import plan_startup
from ..zero3.optimizer import DynamicStage3Optimizer
from . import peft as peers
from .table import rebound, wrap


class ExtendedZeroConfig(DeepSpeedZeroConfig):
    deepspeed_ext: ExtConfig


def install() -> None:
    wrap(runtime_config, "get_zero_config", _get_zero_config)
    wrap(runtime_config.DeepSpeedConfig, "print_user_config", _print_user_config)
    wrap(DeepSpeedEngine, "_do_sanity_check", _do_sanity_check)
    wrap(DeepSpeedEngine, "_configure_optimizer", _configure_optimizer)
    wrap(DeepSpeedEngine, "step", _step)
    wrap(DeepSpeedEngine, "save_checkpoint", _save_checkpoint)
    wrap(DeepSpeedEngine, "load_checkpoint", _load_checkpoint)
    wrap(DeepSpeedEngine, "_zero3_consolidated_16bit_state_dict", _consolidated_state_dict)
    peers.install()


def block_of(engine: Any) -> ExtConfig | None:
    return getattr(engine._config.zero_config, BLOCK_KEY, None)


def _get_zero_config(stock: Callable, config: dict[str, Any]) -> Any:
    zero = config.get("zero_optimization")
    if BLOCK_KEY in config:
        # Stock ignores unknown keys at the top, and would train everything.
        raise ConfigError(f"the {BLOCK_KEY} block belongs inside zero_optimization, not at the top of the config")
    if not isinstance(zero, dict) or BLOCK_KEY not in zero:
        return stock(config)
    support.check_version()
    return ExtendedZeroConfig(**{**zero, BLOCK_KEY: parse_block(zero[BLOCK_KEY])})


def _print_user_config(stock: Callable, config: Any) -> None:
    """Rank 0 alone logs the config as JSON, and would die of a slice or a tensor in a selection."""
    settings = config._param_dict
    if hasattr(config.zero_config, BLOCK_KEY):
        zero = settings["zero_optimization"]
        settings = {**settings, "zero_optimization": {**zero, BLOCK_KEY: reprlib.repr(zero[BLOCK_KEY])}}
    with rebound(config, "_param_dict", settings):
        stock(config)


def _do_sanity_check(stock: Callable, engine: Any) -> None:
    if block := block_of(engine):
        support.check_engine(engine)
        _optimizer_class(block)
    stock(engine)


def _configure_optimizer(stock: Callable, engine: Any, client: Any, model_parameters: list[Any]) -> None:
    try:
        if block := block_of(engine):
            _configure_dynamic_optimizer(stock, engine, block, client, model_parameters)
        else:
            _refuse_marked_model(engine.module)
            stock(engine, client, model_parameters)
    except DeepSpeedExtError:
        # The half-built engine has hooked the model, which could then never run again.
        engine.module_forward_pre_hook.remove()
        engine.module_forward_post_hook.remove()
        raise


def _refuse_marked_model(model: torch.nn.Module) -> None:
    if (request := find_request(model)) and request.schedule is not None:
        raise ConfigError(
            f"the model has a schedule, which stock DeepSpeed would ignore; add {BLOCK_PATH} to the config"
        )
    if restricted := restricted_names(model):
        raise ConfigError(
            f"only some rows of {name_some(restricted)} were selected, and stock DeepSpeed would train them all; "
            f"add {BLOCK_PATH} to the config"
        )


def _configure_dynamic_optimizer(
    stock: Callable, engine: Any, block: ExtConfig, client: Any, model_parameters: list[Any]
) -> None:
    # The engine deletes empty groups from the optimizer, however that was made. Schedulers and joiners need them.
    groups: list[dict[str, Any]] = []

    def remembering(make: Callable) -> Callable:
        def build(parameters: list[Any]) -> torch.optim.Optimizer:
            # With everything frozen until the config's selection applies, callers pass no parameters at all.
            optimizer = make(parameters or [{"params": []}])
            groups[:] = optimizer.param_groups
            return optimizer

        return build

    def configure_zero(optimizer: torch.optim.Optimizer) -> DynamicStage3Optimizer:
        optimizer.param_groups[:] = groups
        peers.install_for_peft()
        startup = plan_startup(engine, optimizer, block)
        # Imported lazily by the engine; it must not find our class under the name of its base.
        import deepspeed.runtime.superoffload.superoffload_stage3  # noqa: F401

        with rebound(stage3, "DeepSpeedZeroOptimizer_Stage3", _optimizer_class(block)):
            zero = type(engine)._configure_zero_optimizer(engine, optimizer)
        zero._start(engine, startup)
        return zero

    if hasattr(client, "param_groups"):
        groups[:] = client.param_groups
    elif client is not None:
        client = remembering(client)
    with (
        rebound(engine, "_configure_basic_optimizer", remembering(engine._configure_basic_optimizer)),
        rebound(engine, "_configure_zero_optimizer", configure_zero),
    ):
        stock(engine, client, model_parameters)


def _step(stock: Callable, engine: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(engine, *args, **kwargs)
    except DeepSpeedExtError:
        # A refused step can be tried again.
        engine._stop_timers(engine.engine_timers.step_timers)
        engine._running_engine_step = False
        raise


def _save_checkpoint(stock: Callable, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(engine.optimizer, DynamicStage3Optimizer):
        return engine.optimizer._checkpointer.save(*args, **kwargs)
    return stock(engine, *args, **kwargs)


def _load_checkpoint(stock: Callable, engine: Any, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any) -> Any:
    if isinstance(engine.optimizer, DynamicStage3Optimizer):
        return engine.optimizer._checkpointer.load(load_dir, tag, *args, **kwargs)
    if holds_our_format(load_dir, tag):
        raise CheckpointError(
            f"the checkpoint in {load_dir} needs an engine with an optimizer and a {BLOCK_PATH} block. For the weights "
            "alone, use deepspeed_ext.checkpoint.read_state_dict or deepspeed-ext export"
        )
    return stock(engine, load_dir, tag, *args, **kwargs)


def _consolidated_state_dict(stock: Callable, engine: Any, exclude_frozen_parameters: bool = False) -> Any:
    """Trainer saves PEFT models through it. Stock goes by the flags, and would leave out what trained earlier."""
    if not isinstance(engine.optimizer, DynamicStage3Optimizer):
        return stock(engine, exclude_frozen_parameters)
    switcher = engine.optimizer._switcher
    switcher.take_in()
    kept = switcher.reached | adapter_names(engine.module) if exclude_frozen_parameters else ()
    params = switcher.planner.params
    hidden = [params[name] for name in kept if not params[name].requires_grad and params[name].is_floating_point()]
    for param in hidden:
        set_flag(param, True)
    try:
        return stock(engine, exclude_frozen_parameters)
    finally:
        for param in hidden:
            set_flag(param, False)


def _optimizer_class(block: ExtConfig) -> type[DynamicStage3Optimizer]:
    try:
        cls = pkgutil.resolve_name(block.optimizer_class)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{BLOCK_PATH}.optimizer_class: cannot import {block.optimizer_class!r}: {error}") from error
    if not isinstance(cls, type) or not issubclass(cls, DynamicStage3Optimizer):
        raise ConfigError(
            f"{BLOCK_PATH}.optimizer_class: {block.optimizer_class!r} is not a subclass of DynamicStage3Optimizer"
        )
    return cls
