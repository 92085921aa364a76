"""What the inner optimizer's param groups hold during one call of its ``step``. Between calls they are empty."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.ops.adam import FusedAdam
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..errors import UnsupportedError
from .cohort import Cohort, Gradients, WholeCohort
from .inner_optimizer import nested_optimizers
from .optimizer_traits import has_step_hooks
from .rates import Rates

Arrange = Callable[[dict[str, Any], int, list[Cohort]], None]
"""Puts cohorts into a param group, which is the one with this index or a copy of it."""


@contextmanager
def in_their_groups(optimizer: Optimizer, rates: Rates, gradients: Gradients, arrange: Arrange) -> Iterator[None]:
    """Inside the block the groups hold these cohorts, with their gradients.

    Cohorts with a rate of their own are in copies of their groups. So are those with a further step count, if the
    optimizer has one count for a group. Step hooks see no copies, and what they set in a group holds for its copies.
    """
    parts = nested_optimizers(optimizer).values()
    groups = _Groups(optimizer, rates, gradients, arrange)
    with ExitStack() as stack:
        stack.callback(groups.empty)
        for cohort, gradient in gradients.items():
            cohort.key.grad = gradient
        groups.split()
        for part in filter(has_step_hooks, parts if groups.copies else ()):
            stack.enter_context(_around_step_hooks(part, groups.unite, groups.split))
        yield
        groups.check_rates()


@dataclass
class _Copy:
    group: dict[str, Any]
    original: int
    share: float
    cohorts: list[Cohort]
    rate: Any = None
    """The ``lr`` that it was last given."""


class _Groups:
    """Holds the copies, and moves the cohorts between them and the user's groups."""

    def __init__(self, optimizer: Optimizer, rates: Rates, cohorts: Iterable[Cohort], arrange: Arrange) -> None:
        self._optimizer, self._arrange = optimizer, arrange
        self._originals = list(optimizer.param_groups)
        self._members: list[list[Cohort]] = [[] for _ in self._originals]
        self._staying: list[list[Cohort]] = [[] for _ in self._originals]
        self.copies: list[_Copy] = []
        parts = nested_optimizers(optimizer).values()
        self._lists = [(part.param_groups, list(part.param_groups)) for part in parts]
        # FusedAdam has a count for each tensor, but uses and advances only that of a group's last one.
        alone = {id(group) for part in parts if isinstance(part, FusedAdam) for group in part.param_groups}
        if alone:  # DeepSpeed's Muon gives its Adam a new group only inside the step
            alone |= {id(group) for group in self._originals if group.get("use_muon") is False}
        together: dict[tuple[int, float, object], list[Cohort]] = {}
        for cohort in cohorts:
            count = (
                cohort
                if id(self._originals[cohort.group]) in alone
                else cohort.steps
                if self._shares_count(cohort)
                else None
            )
            together.setdefault((cohort.group, rates.share(cohort), count), []).append(cohort)
            self._members[cohort.group].append(cohort)
        for (index, share, _), own in together.items():
            group = self._originals[index]
            if share == 1 and not self._staying[index]:
                self._staying[index] = own
            else:
                self.copies.append(_Copy(group := dict(group), index, share, own))
            if self._shares_count(own[0]):
                done = own[0].steps - 1
                group["step"] = torch.full_like(group["step"], done) if torch.is_tensor(group["step"]) else done
        self._before_hooks = [dict(group) for group in self._originals]

    def split(self) -> None:
        for copy in self.copies:
            original, before = self._originals[copy.original], self._before_hooks[copy.original]
            copy.group |= {key: value for key, value in original.items() if value is not before.get(key)}
            if copy.share != 1:
                copy.group["lr"] = copy.rate = original["lr"] * copy.share
        self._show(self._staying, self.copies)

    def unite(self) -> None:
        self.check_rates()
        self._show(self._members, [])
        self._before_hooks = [dict(group) for group in self._originals]

    def empty(self) -> None:
        self._show([[] for _ in self._originals], [])
        for members in self._members:
            for cohort in members:
                cohort.key.grad = None

    def check_rates(self) -> None:
        if any(copy.rate is not None and copy.group["lr"] is not copy.rate for copy in self.copies):
            raise UnsupportedError(
                f"the step of {type(self._optimizer).__name__} sets its own learning rate, which undoes lr_scale and "
                "thaw_warmup_steps; set the rate in a scheduler or a step hook"
            )

    def _shares_count(self, cohort: Cohort) -> bool:
        """Whether the group has Adam's step count, as in apex. Whole tensors stay in their real groups."""
        return "step" in self._originals[cohort.group] and not isinstance(cohort, WholeCohort)

    def _show(self, members: list[list[Cohort]], copies: list[_Copy]) -> None:
        for index, (group, cohorts) in enumerate(zip(self._originals, members, strict=True)):
            self._arrange(group, index, cohorts)
        for copy in copies:
            self._arrange(copy.group, copy.original, copy.cohorts)
        # In place, since a wrapper shares the list with the optimizer inside it.
        for listed, groups in self._lists:
            own = set(map(id, groups))
            listed[len(groups) :] = [copy.group for copy in copies if id(self._originals[copy.original]) in own]


@contextmanager
def _around_step_hooks(optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Bracket the pre-hooks, and the post-hooks. They run once for each class whose ``step`` is called."""
    with ExitStack() as stack:
        for register, call in [  # torch runs the global pre-hooks first, and the global post-hooks last
            (register_optimizer_step_pre_hook, before),
            (optimizer.register_step_pre_hook, after),
            (optimizer.register_step_post_hook, before),
            (register_optimizer_step_post_hook, after),
        ]:
            handle = register(lambda stepping, *_, call=call: call() if stepping is optimizer else None)
            hooks: Any = stack.enter_context(handle).hooks_dict_ref()
            hooks.move_to_end(handle.id, last=call is after)
        yield
