"""The seam between cohorts and the inner optimizer. Only the rule knows how that optimizer sees a cohort."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import compat
from ..distributed.exchange import ROUND_SIZE, in_rounds
from ..errors import SwitchError, UnsupportedError, name_some
from ..selection import Selected, TensorInfo
from . import optimizer_traits as traits
from .cohort import Cohort, Gradients, WholeCohort
from .initial_state import InitialState
from .inner_optimizer import forget_parameter, lists_by_position, state_by_other_keys, state_of
from .nested import arrays_in
from .one_process import as_one_process
from .paged_memory import reusing_pages
from .placement import Placement, placement_in, placement_of
from .rates import Rates
from .reach import check_reach
from .step_groups import Arrange, in_their_groups


class RuleState(NamedTuple):
    """The optimizer's state for one cohort, in the form that is split, moved and saved."""

    moments: dict[str, torch.Tensor]
    """The tensors that are laid out like the master. They follow their elements to any cohort and any world size."""
    other: dict[str, Any]
    """Everything else, which is all the state of a whole tensor. It is copied whole."""

    @property
    def entries(self) -> dict[str, Any]:
        return self.moments | self.other

    @property
    def arrays(self) -> list[torch.Tensor]:
        """What moves between devices with the master. A scalar stays where the optimizer put it."""
        return arrays_in(self.entries)


class UpdateRule:
    """Owns the inner optimizer's state for each cohort, and makes the calls of its ``step``. See Note [Placement]."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        """Call it while the optimizer's groups still list their parameters."""
        self.optimizer, self.placement = optimizer, placement_of(optimizer)
        is_declared = self.placement is Placement.OWNER and not traits.is_known(optimizer)
        if is_declared and any(
            lists_by_position(optimizer, group, len(group["params"])) for group in optimizer.param_groups
        ):
            self.placement = Placement.EVERY_RANK  # a rank that had only some tensors would misread those lists
        check_reach(optimizer, self.placement)
        self._orthogonalizes = compat.leaves_muon_to_zero(optimizer)
        self.initial = InitialState(optimizer) if self.placement.is_whole else None

    @property
    def can_split(self) -> bool:
        """Whether each row and column of every tensor is a parameter of its own."""
        return self.placement is Placement.ELEMENTS

    @property
    def can_merge(self) -> bool:
        """Whether cohorts with the same param group and step count may be united."""
        return self.can_split and traits.can_merge_state(self.optimizer)

    def placement_in(self, group: int | Mapping[str, Any]) -> Placement:
        """Takes a param group's index, or its options."""
        options = self.optimizer.param_groups[group] if isinstance(group, int) else group
        return placement_in(options, self.optimizer, self.placement)

    @property
    def memory_advice(self) -> str | None:
        """What would help a rank that has no room for its tensors."""
        kind, select = type(self.optimizer).__name__, "select fewer or smaller tensors, or some of their columns"
        if self.placement is Placement.EVERY_RANK:
            return (
                f"{kind} has all that trains whole on every rank. Set its attribute `per_tensor_update = True` if it "
                f"updates each tensor on its own, or `elementwise_update = True` if each element; or {select}"
            )
        if self.placement is Placement.OWNER:
            return f"{kind} needs each tensor whole on one rank; {select}"
        return None

    def check_selection(self, selected: Selected) -> None:
        """Raises ``UnsupportedError`` if the optimizer's step would refuse these tensors."""
        takes_only_matrices = type(self.optimizer).step.__module__ == "torch.optim._muon"
        if takes_only_matrices and (others := [tensor.name for tensor in selected if len(tensor.shape) != 2]):
            raise UnsupportedError(
                f"torch's Muon trains only matrices, and not {name_some(others)}. Leave them out, or use "
                '"optimizer": {"type": "Muon"} in the DeepSpeed config, which gives them to Adam'
            )

    def check_restart(self, tensors: Iterable[TensorInfo]) -> None:
        """Raises if these tensors are to start fresh, or with other rows, and their state is out of our reach."""
        if (names := [tensor.name for tensor in tensors]) and arrays_in(state_by_other_keys(self.optimizer)):
            raise UnsupportedError(
                f"{type(self.optimizer).__name__} keeps state under other keys than its parameters, so "
                f"{name_some(names)} cannot start fresh or change their rows or columns"
            )

    def check_mode(self, tensors: Iterable[TensorInfo]) -> None:
        """Raises if these tensors' state is to be kept or resumed while the weights are a schedule-free average."""
        is_averaged = any(group.get("train_mode") is False for group in self.optimizer.param_groups)
        if is_averaged and (names := [tensor.name for tensor in tensors]):
            raise SwitchError(
                f"the optimizer is in eval mode, and the kept state of {name_some(names)} belongs to their weights in "
                "training mode; call optimizer.train() before this switch"
            )

    def check_rates(self, rates: Rates, group_of: Callable[[TensorInfo], int] | None) -> None:
        """Raises ``UnsupportedError`` unless the optimizer would follow ``lr_scale`` and ``thaw_warmup_steps``."""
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
        if group_of is not None:
            self.check_undivided(rates, {tensor: group_of(tensor) for tensor in rates.factors.divided})

    def check_undivided(self, rates: Rates, groups: Mapping[TensorInfo, int]) -> None:
        """Raises if ``lr_scale`` divides one of these tensors, and the optimizer treats it as one in its group."""
        divided = (tensor for tensor in rates.factors.divided if tensor in groups)
        if names := [tensor.name for tensor in divided if self.placement_in(groups[tensor]) is not Placement.ELEMENTS]:
            raise self.needs_elementwise(f"lr_scale for rows or columns of {name_some(names)}")

    def needs_elementwise(self, request: str) -> UnsupportedError:
        return UnsupportedError(
            f"{request} needs an optimizer that updates each element on its own, such as AdamW or SGD, and "
            f"{type(self.optimizer).__name__} is not known to. If it does, give it the attribute "
            "`elementwise_update = True` before initialize"
        )

    def state_of(self, cohort: Cohort) -> RuleState:
        entries = state_of(self.optimizer, cohort.key)
        return RuleState({}, dict(entries)) if isinstance(cohort, WholeCohort) else classify(entries, cohort.param)

    def update_state(self, cohort: Cohort, entries: Mapping[str, Any]) -> None:
        state_of(self.optimizer, cohort.key).update(entries)

    def forget(self, cohort: Cohort) -> None:
        forget_parameter(self.optimizer, cohort.key)

    def batches(self, cohorts: Sequence[Cohort]) -> list[list[Cohort]]:
        """Divides the active cohorts among the calls of ``step``. Whole ones are divided alike on every rank.

        Small batches bound the temporary memory, where no hook can tell the difference.
        """
        flat = [cohort for cohort in cohorts if not isinstance(cohort, WholeCohort) and cohort.master.numel()]
        whole = [cohort for cohort in cohorts if isinstance(cohort, WholeCohort)]
        # Even a rank that holds nothing makes a call, since a hook or a scheduler may count the calls.
        if self.placement is Placement.EVERY_RANK or not traits.may_step_in_parts(self.optimizer):
            return [[*flat, *whole]]
        # A master travels with its gradient.
        rounds = in_rounds([2 * cohort.part.numel for cohort in whole], [c.owner for c in whole], ROUND_SIZE)
        batches = [[cohort] for cohort in flat]
        batches += ([whole[index] for index in own] for own in rounds)
        return batches or [[]]

    def step(self, gradients: Gradients, scale: float, rates: Rates, arrange: Arrange) -> None:
        """Updates one batch with ``gradients`` times ``scale``. Their memory is reused afterwards."""
        optimizer: Any = self.optimizer
        options = {}
        if scale != 1.0:
            if compat.scales_in_kernel(optimizer) and all(g.dtype == torch.float32 for g in gradients.values()):
                options["grad_scale"] = scale  # saves a pass over host memory
            else:
                for gradient in gradients.values():
                    gradient.mul_(scale)
        for cohort, gradient in gradients.items():
            self.start_state(cohort)
            if self._orthogonalizes and (group := optimizer.param_groups[cohort.group])["use_muon"]:
                compat.orthogonalize(gradient, optimizer.state[cohort.key], group)
        with in_their_groups(optimizer, rates, gradients, arrange), as_one_process(optimizer), reusing_pages(optimizer):
            optimizer.step(**options)
        # Some optimizers keep the gradient itself as their first momentum.
        for cohort, gradient in gradients.items():
            for key, value in cohort.state.entries.items():
                if type(value) is torch.Tensor and value.data_ptr() == gradient.data_ptr():
                    cohort.update_state({key: value.clone()})

    def start_state(self, cohort: Cohort) -> None:
        """Gives a fresh cohort the state that the optimizer's constructor would have made for it."""
        optimizer = self.optimizer
        if isinstance(optimizer, torch.optim.Adagrad) and not cohort.state.entries:
            # The Adagrad of torch 2.10 makes state only in its constructor.
            settings = {key: optimizer.defaults[key] for key in ("initial_accumulator_value", "fused")}
            cohort.update_state(torch.optim.Adagrad([cohort.key], **settings).state[cohort.key])
        elif self.initial and isinstance(cohort, WholeCohort) and not cohort.state.entries:
            cohort.update_state(self.initial.of(cohort.shard.info, cohort.part, cohort.key))


def classify(entries: Mapping[str, Any], master: torch.Tensor) -> RuleState:
    """The reverse of ``RuleState.entries``, for a flat master."""
    moments = {key: value for key, value in entries.items() if torch.is_tensor(value) and value.shape == master.shape}
    return RuleState(moments, {key: value for key, value in entries.items() if key not in moments})
