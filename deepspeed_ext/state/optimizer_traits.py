"""What is known about the inner optimizer: how it may be called, and whether its state can be merged."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_pre_hook,
)

from .placement import Placement, look_up, placement_of, step_author

_guards: set[int] = set()


def guard_every_step(check: Callable[[torch.optim.Optimizer], None]) -> None:
    """Calls ``check`` before each step of any optimizer. It may only raise, and so does not count as a step hook."""
    _guards.add(register_optimizer_step_pre_hook(lambda optimizer, *_: check(optimizer)).id)


def is_known(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its ``step`` is that of a known optimizer that keeps all its state in ``state[param]``."""
    return (known := look_up(optimizer)) is not None and known.is_simple


def may_step_in_parts(optimizer: torch.optim.Optimizer) -> bool:
    """Whether nobody could tell one call of ``step`` for each cohort from one call for all."""
    own = vars(optimizer)
    # A scheduler wraps the instance's step only to note that it was called.
    replaced = "step" in own and not (
        hasattr(own["step"], "_wrapped_by_lr_sched")
        and getattr(own["step"], "__wrapped__", None) is type(optimizer).step
    )
    return is_known(optimizer) and not replaced and not has_step_hooks(optimizer)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A wrapper that does not call the constructor of ``Optimizer`` runs none."""
    own = [vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post")]
    return None not in own and any([*own, _global_optimizer_pre_hooks.keys() - _guards, _global_optimizer_post_hooks])


def has_stateless_groups(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a param group that is made for one step, with a rate of its own, acts like one that was always there."""
    declared = getattr(optimizer, "stateless_groups", None)
    return is_known(optimizer) if declared is None else bool(declared)


def reads_rate_once(optimizer: torch.optim.Optimizer) -> bool:
    """Rprop takes the rate only for its first step size."""
    return is_known(optimizer) and step_author(optimizer) == "Rprop"


def can_merge_state(optimizer: torch.optim.Optimizer) -> bool:
    """Whether elements of one param group and step count are sure to share all the state that is not their own."""
    # NAdam and ASGD remember past hyperparameters, and with dampening a missing momentum is not one of zero.
    dampened = any(group.get("dampening") for group in optimizer.param_groups)
    is_plain = is_known(optimizer) and step_author(optimizer) not in ("NAdam", "ASGD")
    return is_plain and placement_of(optimizer) is Placement.ELEMENTS and not dampened
