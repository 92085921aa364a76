"""The update rules. Today there is one, which shows each cohort to the inner optimizer as one flat parameter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import compat
from ..errors import UnsupportedError, name_some
from ..selection import Selected, describe
from . import optimizer_traits as traits
from .cohort import Cohort
from .inner_optimizer import forget_parameter, state_of
from .rates import Rates
from .step_groups import in_their_groups
from .update_rule import Gradients, RuleState, UpdateRule


def rule_for(optimizer: torch.optim.Optimizer) -> UpdateRule:
    return FlatShardRule(optimizer)


class FlatShardRule(UpdateRule):
    """The optimizer steps the packed masters of this rank, so it never sees a frozen element or a tensor's shape."""

    @property
    def can_split(self) -> bool:
        return traits.is_elementwise(self.optimizer)

    @property
    def can_merge(self) -> bool:
        return traits.can_merge_state(self.optimizer)

    def check_selection(self, selected: Selected) -> None:
        if not self.can_split and (parts := {tensor: part for tensor, part in selected.items() if not part.is_whole}):
            raise self._needs_elementwise(f"training rows or columns ({describe(parts)})")

    def check_rates(self, rates: Rates) -> None:
        optimizer, kind, keys = self.optimizer, type(self.optimizer).__name__, " and ".join(rates.keys)
        if keys and any(group.get("lr") is None for group in optimizer.param_groups):
            raise UnsupportedError(f"{keys} would multiply the learning rate, and {kind} has none; give it one")
        if keys and not traits.has_stateless_groups(optimizer):
            raise UnsupportedError(
                f"{keys} would be exact only with an optimizer that reads its rate from each param group and keeps no "
                f"state there, such as AdamW or SGD, and {kind} is not known to. If it does, give it the attribute "
                "`stateless_groups = True`"
            )
        if rates.warmup_steps and traits.reads_rate_once(optimizer):
            raise UnsupportedError(
                f"under thaw_warmup_steps, {kind} would keep its first rate for good; remove that key"
            )
        if (patterns := rates.factors.part_patterns) and not self.can_split:
            raise self._needs_elementwise(f"lr_scale for rows or columns ({name_some(patterns)})")

    def state_of(self, cohort: Cohort) -> RuleState:
        return self.classify(state_of(self.optimizer, cohort.param), cohort.param)

    def classify(self, entries: Mapping[str, Any], master: torch.Tensor) -> RuleState:
        moments = {
            key: value for key, value in entries.items() if torch.is_tensor(value) and value.shape == master.shape
        }
        return RuleState(moments, {key: value for key, value in entries.items() if key not in moments})

    def update_state(self, cohort: Cohort, entries: Mapping[str, Any]) -> None:
        state_of(self.optimizer, cohort.param).update(entries)

    def forget(self, cohort: Cohort) -> None:
        forget_parameter(self.optimizer, cohort.param)

    def batches(self, cohorts: Sequence[Cohort]) -> list[list[Cohort]]:
        """One cohort at a time bounds the temporary memory, where no hook can tell the difference."""
        held = [cohort for cohort in cohorts if cohort.master.numel()]
        # Even a rank that holds nothing makes a call, since a hook or a scheduler may count the calls.
        return [[cohort] for cohort in held] if held and traits.may_step_in_parts(self.optimizer) else [held]

    def step(self, gradients: Gradients, scale: float, rates: Rates) -> None:
        optimizer: Any = self.optimizer
        options = {}
        if scale != 1.0:
            if compat.scales_in_kernel(optimizer) and all(g.dtype == torch.float32 for g in gradients.values()):
                options["grad_scale"] = scale  # saves a pass over host memory
            else:
                for gradient in gradients.values():
                    gradient.mul_(scale)
        for cohort in gradients:
            if isinstance(optimizer, torch.optim.Adagrad) and not cohort.state.entries:
                # The Adagrad of torch 2.10 makes state only in its constructor.
                settings = {key: optimizer.defaults[key] for key in ("initial_accumulator_value", "fused")}
                cohort.update_state(torch.optim.Adagrad([cohort.param], **settings).state[cohort.param])
        with in_their_groups(optimizer, rates, gradients):
            optimizer.step(**options)
        # Some optimizers keep the gradient itself as their first momentum.
        for cohort, gradient in gradients.items():
            for key, value in cohort.state.moments.items():
                if value.data_ptr() == gradient.data_ptr():
                    cohort.update_state({key: value.clone()})

    def _needs_elementwise(self, request: str) -> UnsupportedError:
        return UnsupportedError(
            f"{request} needs an optimizer that updates each element on its own, such as AdamW or SGD, and "
            f"{type(self.optimizer).__name__} is not known to. If it does, give it the attribute "
            "`elementwise_update = True`"
        )
