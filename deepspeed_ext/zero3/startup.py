"""The first trainable set. It is planned and agreed before the model is partitioned, so a mistake costs nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..config import BLOCK_PATH, ExtConfig
from ..errors import ConfigError, name_some, warn
from ..selection import Catalog, RowsByName, resolve, resolve_axolotl
from .consensus import agree
from .marks import Marks, find_request
from .plan import Plan, Planner
from .support import check_optimizer


@dataclass(frozen=True)
class Startup:
    config: ExtConfig
    planner: Planner
    marks: Marks
    plan: Plan


def plan_startup(engine: Any, optimizer: torch.optim.Optimizer, config: ExtConfig) -> Startup:
    request = find_request(engine.module)

    def prepare() -> Startup:
        check_optimizer(optimizer)
        if request and config.selection_keys:
            raise ConfigError(
                f"set_trainable was called before initialize, and {BLOCK_PATH}.{config.selection_keys[0]} also says "
                "what trains; keep one"
            )
        planner = Planner(engine.module, optimizer)
        marks = Marks(engine.module, planner.catalog, planner.params)
        target = configured_selection(config, planner.catalog)
        plan = planner.plan(
            marks.read() if target is None else target, {}, {}, config.on_freeze, request.group_of if request else None
        )
        return Startup(config, planner, marks, plan)

    startup = agree(
        engine.seq_data_parallel_group,
        "initialize",
        prepare,
        lambda s: {**s.plan.facts(s.planner.catalog), "on_freeze": config.on_freeze},
    )
    unlisted = [name for name in startup.plan.target if name not in startup.planner.groups]
    if unlisted and not request and not config.selection_keys:
        warn(
            f"{name_some(unlisted)} require a gradient but were not given to the optimizer. Unlike in stock DeepSpeed "
            "they will train; to freeze them, set requires_grad to False"
        )
    return startup


def configured_selection(config: ExtConfig, catalog: Catalog) -> RowsByName | None:
    """What the config selects, or None if it leaves that to the flags."""
    if config.trainable is not None:
        return resolve(config.trainable, catalog)
    if config.unfrozen_parameters is not None:
        return resolve_axolotl(config.unfrozen_parameters, catalog)
    return None
