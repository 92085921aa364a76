"""The first trainable set. It is planned and agreed before the model is partitioned, so a mistake costs nothing."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import torch

from ..compat import Engine
from ..config.block import BLOCK_PATH, ExtConfig
from ..config.refusals import check_optimizer
from ..errors import ConfigError, UnsupportedError, name_some
from ..model.pending_requests import Request, check_waiting_schedules, covered_by_selections, find_request
from ..model.restrictions import RecordedSelection
from ..runtime.coordinator import Coordinator
from ..schedules import bind
from ..selection import Catalog, Factors, RowsByName, resolve, resolve_axolotl, subtract
from ..state.inner_optimizer import has_own_state, own_state
from ..state.optimizer_traits import has_stateless_groups, is_elementwise, reads_rate_once
from ..state.rates import Rates
from .plan import Plan, Planner
from .running_schedule import RunningSchedule
from .sequence import prepare_kernels

_SAME_ON_ALL_RANKS = {"lr_scale", "thaw_warmup_steps", "on_freeze", "drop_rounding", "auto_refresh", "keep_gathered"}


@dataclass(frozen=True)
class Startup:
    """What the ranks agreed on at ``initialize``."""

    config: ExtConfig
    planner: Planner
    recorded: RecordedSelection
    schedule: RunningSchedule | None
    plan: Plan
    rates: Rates
    unlisted: list[str]
    """What requires a gradient, and neither the optimizer nor a selection has."""


def plan_startup(
    engine: Engine, optimizer: torch.optim.Optimizer, config: ExtConfig, offloaded: bool = False
) -> Startup:
    request = find_request(engine.module) or Request()
    source = config.schedule or request.schedule

    with Coordinator(engine.seq_data_parallel_group).vote("initialize") as vote:
        check_optimizer(optimizer)
        _check_state_dict(optimizer)
        check_waiting_schedules(engine.module)
        if request != Request() and config.selection_keys:
            raise ConfigError(
                f"{'set_trainable' if request.selected else 'set_schedule'} was called before initialize, and "
                f"{BLOCK_PATH}.{config.selection_keys[0]} also says what trains; keep one"
            )
        planner = Planner(engine.module, optimizer)
        rates = _rates(config, planner.catalog, optimizer)
        recorded = RecordedSelection(engine.module, planner.catalog, planner.params)
        schedule = None if source is None else RunningSchedule(source, recorded.read(), planner)
        target = schedule.at(0).selected if schedule else configured_selection(config, planner.catalog)
        unlisted = []
        if target is None:
            flagged, asked = recorded.read(), covered_by_selections(engine.module)
            unlisted = [name for name in flagged if name not in planner.groups and planner.params[name] not in asked]
            target = subtract(flagged, {name: flagged[name] for name in unlisted})
            if unlisted and not target:
                raise ConfigError(f"{name_some(unlisted)} require a gradient, but the optimizer was given none of them")
        plan = planner.plan(target, {}, {}, config.on_switch, request.group_of)
        selections = (
            [plan.target, *(part.selected for part in schedule.schedule.parts())] if schedule else [plan.target]
        )
        tensors = planner.catalog.tensors
        has_rows = any(rows != tensors[name].all_rows for part in selections for name, rows in part.items())
        if has_rows or rates.factors.row_patterns:
            prepare_kernels(torch.device("cpu") if offloaded else None)
        settings = config.model_dump_json(include=_SAME_ON_ALL_RANKS)
        vote.must_match |= {**plan.to_compare(planner.catalog), **(schedule.to_compare() if schedule else {})}
        vote.must_match["the settings"] = settings

    return Startup(config, planner, recorded, schedule, plan, rates, unlisted)


def check_without_flags(engine: Engine, optimizer: object, config: ExtConfig) -> None:
    """The checks of ``plan_startup`` that can be made while an earlier engine still controls the model's flags."""

    with Coordinator(engine.seq_data_parallel_group).vote("initialize"):
        catalog = Catalog.of(engine.module)
        if isinstance(optimizer, torch.optim.Optimizer):
            check_optimizer(optimizer)
            _rates(config, catalog, optimizer)
        else:
            Factors(config.lr_scale, catalog)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real start-up gives them
            configured_selection(config, catalog)
        if config.schedule is not None and getattr(config.schedule, "blocks", None) != "auto":
            bind(config.schedule, engine.module, catalog, {})


def _rates(config: ExtConfig, catalog: Catalog, optimizer: torch.optim.Optimizer) -> Rates:
    """Raises unless the optimizer would take these rates as it takes those of its own param groups."""
    rates, kind = Rates(Factors(config.lr_scale, catalog), config.thaw_warmup_steps), type(optimizer).__name__
    keys = " and ".join(key for key in ("lr_scale", "thaw_warmup_steps") if getattr(config, key))
    if keys and any(group.get("lr") is None for group in optimizer.param_groups):
        raise UnsupportedError(f"{keys} would multiply the learning rate, and {kind} has none; give it one")
    if keys and not has_stateless_groups(optimizer):
        raise UnsupportedError(
            f"{keys} would be exact only with an optimizer that reads its rate from each param group and keeps no "
            f"state there, such as AdamW or SGD, and {kind} is not known to. If it does, give it the attribute "
            "`stateless_groups = True`"
        )
    if rates.warmup_steps and reads_rate_once(optimizer):
        raise UnsupportedError(f"under thaw_warmup_steps, {kind} would keep its first rate for good; remove that key")
    if (patterns := rates.factors.row_patterns) and not is_elementwise(optimizer):
        raise UnsupportedError(
            f"lr_scale for rows ({name_some(patterns)}) needs an optimizer that updates each element on its own, and "
            f"{kind} is not known to. If it does, give it the attribute `elementwise_update = True`"
        )
    return rates


def _check_state_dict(optimizer: torch.optim.Optimizer) -> None:
    """A run must not find out at its first save."""
    try:
        if has_own_state(optimizer):
            own_state(optimizer)
    except Exception as error:
        raise UnsupportedError(
            f"deepspeed_ext could not save the state of {type(optimizer).__name__}: while its param groups are empty, "
            f"as they are between steps, its state_dict raises {error!r}"
        ) from error


def configured_selection(config: ExtConfig, catalog: Catalog) -> RowsByName | None:
    """What the config selects, or None if it leaves that to the flags."""
    if config.trainable is not None:
        return resolve(config.trainable, catalog)
    if config.unfrozen_parameters is not None:
        return resolve_axolotl(config.unfrozen_parameters, catalog)
    return None
