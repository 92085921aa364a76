"""Makes ``deepspeed.initialize`` check the config for refused features, and build our optimizer."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import compat
from ..backends.replicated.optimizer import DynamicZeroOptimizer
from ..backends.sharded.gathering.units import mark_mixtures_as_leaves
from ..backends.sharded.optimizer import DynamicStage3Optimizer
from ..config.block import BLOCK_KEY, BLOCK_PATH, ExtConfig
from ..config.refusals import check_engine, check_whole_weights
from ..distributed.roll_call import call_roll, sign_in
from ..errors import ConfigError, DeepSpeedExtError, name_some
from ..model.pending_requests import check_waiting_schedules, find_request
from ..model.plain_optimizers import note_that_block_was_used
from ..model.restrictions import restricted_names
from ..switching.startup import check_without_flags, plan_startup
from ..training import live_engines
from .deepspeed_config import add_given_block, block_of
from .omitted_keys import check_batch_size, gather_on_model_save


def begin_zero_init(original: Callable, init: compat.ZeroInit, *args: Any, **kwargs: Any) -> None:
    sign_in()  # given a module, the constructor broadcasts it
    original(init, *args, **kwargs)
    sign_in()  # the constructor may also have started torch.distributed


def check_features(original: Callable, engine: compat.Engine) -> None:
    sign_in()
    if compat.is_given_an_optimizer(engine):
        add_given_block(compat.config_of(engine))
    if block := block_of(compat.config_of(engine)):
        check_engine(engine)
        check_batch_size(engine)
        gather_on_model_save(compat.config_of(engine))
        _optimizer_class(engine, block)
    original(engine)


def configure_optimizer(original: Callable, engine: compat.Engine, client: Any, model_parameters: list[Any]) -> None:
    block = block_of(compat.config_of(engine))
    rivals, retired = live_engines.rivals_of(engine.module, plain_ones_too=block is not None), False
    try:
        call_roll(engine.seq_data_parallel_group, has_block=block is not None)
        # Check first and retire the earlier engine afterwards, so that a mistake in the config does not cost it.
        if block is None:
            _refuse_block_in_accelerate_yaml()
            _refuse_selection_without_block(engine.module)
        elif rivals:
            check_without_flags(engine, client, block)
        for rival in rivals:
            live_engines.retire(rival)
            retired = True
        if block is None:
            _refuse_selection_without_block(engine.module)  # a retired engine leaves its schedule on the model
            original(engine, client, model_parameters)
        else:
            note_that_block_was_used()
            _configure_dynamic_optimizer(original, engine, block, client, model_parameters)
    except DeepSpeedExtError as error:
        # The half-built engine has hooked the model, which could then never run again.
        compat.remove_engine_hooks(engine)
        if retired:
            raise type(error)(f"{error}. The model's earlier engine had already been retired") from error
        raise
    live_engines.register(engine)


def _refuse_block_in_accelerate_yaml() -> None:
    """Accelerate drops the keys of ``deepspeed_config`` that it does not know, but passes their names on."""
    fields = os.environ.get("ACCELERATE_CONFIG_DS_FIELDS", "").replace("-", "_").split(",")
    if BLOCK_KEY in fields or BLOCK_PATH in fields:
        raise ConfigError(
            f"Accelerate has dropped the {BLOCK_KEY} block from its YAML file, and everything would train. Start the "
            "job as deepspeed-ext run --block FILE accelerate launch ..., where FILE may be that YAML file. Or write a "
            f"DeepSpeed JSON file with the block as {BLOCK_PATH}, and name it under deepspeed_config_file"
        )


def _refuse_selection_without_block(model: nn.Module) -> None:
    if (request := find_request(model)) and request.schedule is not None:
        raise ConfigError(
            f"the model has a schedule, which plain DeepSpeed would ignore; add {BLOCK_PATH} to the config"
        )
    check_waiting_schedules(model)
    if restricted := restricted_names(model):
        raise ConfigError(
            f"only parts of {name_some(restricted)} were selected, and plain DeepSpeed would train them all; "
            f"add {BLOCK_PATH} to the config"
        )


def _configure_dynamic_optimizer(
    original: Callable, engine: compat.Engine, block: ExtConfig, client: Any, model_parameters: list[Any]
) -> None:
    # The engine deletes empty groups from the optimizer, however that was made. Schedulers and later thaws need them.
    groups: list[dict[str, Any]] = []

    def remembering(make: Callable) -> Callable:
        def build(parameters: list[Any]) -> torch.optim.Optimizer:
            if client is None and compat.config_of(engine).optimizer_name == "muon":
                optimizer = compat.build_muon(make, parameters)
            else:  # with everything frozen until the config's selection applies, callers pass no parameters at all
                optimizer = make(parameters or [{"params": []}])
            groups[:] = optimizer.param_groups
            return optimizer

        return build

    def build_zero(optimizer: torch.optim.Optimizer) -> object:
        optimizer.param_groups[:] = groups
        cls = _optimizer_class(engine, block)
        whole = issubclass(cls, DynamicZeroOptimizer)
        if whole:
            check_whole_weights(engine)
        startup = plan_startup(engine, optimizer, block, compat.offloads_optimizer(engine))
        if not whole:
            mark_mixtures_as_leaves(engine.module, startup.index.catalog)
        zero = cls(engine, optimizer) if whole else compat.build_stage3_optimizer(engine, optimizer, cls)
        zero._start(engine, startup)
        return zero

    if hasattr(client, "param_groups"):
        groups[:] = client.param_groups
    elif client is not None:
        client = remembering(client)
    with compat.building_optimizers(engine, remembering, build_zero):
        original(engine, client, model_parameters)


def _optimizer_class(engine: compat.Engine, block: ExtConfig) -> type:
    """Either of our own classes means the class for the config's stage, so that a user can change only the stage."""
    stage = int(compat.config_of(engine).zero_config.stage)
    base = DynamicStage3Optimizer if stage == 3 else DynamicZeroOptimizer
    try:
        cls = pkgutil.resolve_name(block.optimizer_class)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{BLOCK_PATH}.optimizer_class: cannot import {block.optimizer_class!r}: {error}") from error
    if cls is DynamicStage3Optimizer or cls is DynamicZeroOptimizer:
        return base
    if not isinstance(cls, type) or not issubclass(cls, base):
        raise ConfigError(
            f"{BLOCK_PATH}.optimizer_class: {block.optimizer_class!r} is not a subclass of {base.__name__}, "
            f"the class for stage {stage}"
        )
    return cls
