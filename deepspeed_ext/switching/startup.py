"""The first trainable set. It is planned and agreed before the model is partitioned, so a mistake costs nothing."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import torch

from ..compat import Engine
from ..config.block import BLOCK_PATH, ExtConfig
from ..config.refusals import check_optimizer
from ..errors import ConfigError, UnsupportedError, name_some
from ..model.index import ModelIndex
from ..model.pending_requests import Request, check_waiting_schedules, covered_by_selections, find_request
from ..runtime.coordinator import Coordinator
from ..schedules import ScheduleState, bind
from ..selection import Catalog, Factors, Selected, by_name, describe, resolve, resolve_axolotl, subtract, whole
from ..state.inner_optimizer import has_own_state, own_state
from ..state.rates import Rates
from ..state.update_rule import UpdateRule
from .from_schedule import FromSchedule
from .plan import Plan, check_trainable, make_plan, refuse_empty
from .sequence import prepare_kernels
from .sources import ExplicitChoice, FromFlags, SelectionSource

_SAME_ON_ALL_RANKS = {"lr_scale", "thaw_warmup_steps", "on_freeze", "drop_rounding", "auto_refresh", "keep_gathered"}


@dataclass(frozen=True)
class Startup:
    """What the ranks agreed on at ``initialize``."""

    config: ExtConfig
    index: ModelIndex
    rule: UpdateRule
    rates: Rates
    source: SelectionSource
    schedule_state: ScheduleState
    plan: Plan
    unlisted: Selected
    """What requires a gradient, and neither the optimizer nor a selection has."""
    note: str
    """Tells in the first line of the log which parameters require a gradient and will not train."""


def plan_startup(
    engine: Engine, optimizer: torch.optim.Optimizer, config: ExtConfig, offloaded: bool = False
) -> Startup:
    request = find_request(engine.module) or Request()
    spec = config.schedule or request.schedule

    with Coordinator(engine.seq_data_parallel_group).vote("initialize") as vote:
        check_optimizer(optimizer)
        _check_state_dict(optimizer)
        check_waiting_schedules(engine.module)
        if request != Request() and config.selection_keys:
            raise ConfigError(
                f"{'set_trainable' if request.selected else 'set_schedule'} was called before initialize, and "
                f"{BLOCK_PATH}.{config.selection_keys[0]} also says what trains; keep one"
            )
        index, rule, state = ModelIndex(engine.module, optimizer), UpdateRule(optimizer), ScheduleState()
        rates, unlisted, selections = checked_rates(config, index.catalog, rule, index), Selected(), []
        source: SelectionSource
        if spec is not None:
            source = FromSchedule(index, config, rule, spec, index.flags.read(), state)
            selections = [part.selected for part in source.schedule.parts()]
            idle, why = subtract(source.baseline, source.schedule.reach()), "the schedule never trains"
        elif (selected := configured_selection(config, index.catalog)) is not None:
            source, idle, why = ExplicitChoice(index, config, selected), {}, ""
        else:
            source, unlisted = FromFlags(index, config), _unlisted(index)
            idle, why = whole(unlisted), "the optimizer was not given"
        check_trainable(rule, target := subtract(source.wanted(0), unlisted))
        for selected in (target, *selections):
            rates.factors.check(selected)
        if not source.experts:
            refuse_empty(target, {})
        plan = make_plan(index, target, {}, {}, config.on_switch, request.group_of)
        if (
            source.experts
            or rates.factors.part_patterns
            or not all(part.is_whole for own in (target, *selections) for part in own.values())
        ):
            prepare_kernels(torch.device("cpu") if offloaded else None)
        settings = config.model_dump_json(include=_SAME_ON_ALL_RANKS)
        vote.must_match = {**plan.to_compare(), **source.to_compare(), "the settings": settings}
        vote.must_match["where the optimizer's state lives"] = rule.placement.name
    note = f"; {why} {describe(idle)}" if idle else ""
    return Startup(config, index, rule, rates, source, state, plan, unlisted, note)


def _unlisted(index: ModelIndex) -> Selected:
    flagged, asked = index.flags.read(), covered_by_selections(index.model)
    unlisted = {t: part for t, part in flagged.items() if t not in index.groups and t.param not in asked}
    if unlisted and unlisted == flagged:
        raise ConfigError(
            f"{name_some(by_name(unlisted))} require a gradient, but the optimizer was given none of them"
        )
    return unlisted


def check_without_flags(engine: Engine, optimizer: object, config: ExtConfig) -> None:
    """The checks of ``plan_startup`` that can be made while an earlier engine still controls the model's flags."""

    with Coordinator(engine.seq_data_parallel_group).vote("initialize"):
        catalog = Catalog.of(engine.module)
        if isinstance(optimizer, torch.optim.Optimizer):
            check_optimizer(optimizer)
            checked_rates(config, catalog, UpdateRule(optimizer), None)
        else:
            Factors(config.lr_scale, catalog)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real start-up gives them
            configured_selection(config, catalog)
        if config.schedule is not None and getattr(config.schedule, "blocks", None) != "auto":
            bind(config.schedule, engine.module, catalog, {})


def checked_rates(config: ExtConfig, catalog: Catalog, rule: UpdateRule, index: ModelIndex | None) -> Rates:
    rates = Rates(Factors(config.lr_scale, catalog), config.thaw_warmup_steps)
    rule.check_rates(rates, index.group_for if index and not rule.can_split else None)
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


def configured_selection(config: ExtConfig, catalog: Catalog) -> Selected | None:
    """What the config selects, or None if it leaves that to the flags."""
    if config.trainable is not None:
        return resolve(config.trainable, catalog)
    if config.unfrozen_parameters is not None:
        return resolve_axolotl(config.unfrozen_parameters, catalog)
    return None
