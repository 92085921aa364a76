"""The seam between cohorts and the inner optimizer. Only a rule knows how that optimizer sees a cohort.

To support another kind of optimizer, such as one that needs whole matrices, subclass ``UpdateRule`` and choose the
subclass in ``rules.rule_for``. Masters stay sharded under every rule. ``step`` runs inside ``Coordinator.together``, so
a rule that communicates must first have the ranks confirm, and must give every rank the same batches.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..selection import Selected
from .cohort import Cohort
from .rates import Rates

Gradients = Mapping[Cohort, torch.Tensor]
"""Each cohort's gradient, laid out like its master."""


class RuleState(NamedTuple):
    """The optimizer's state for one cohort, in the form that is split, moved and saved."""

    moments: dict[str, torch.Tensor]
    """The tensors that are laid out like the master. They follow their elements to any cohort and any world size."""
    other: dict[str, Any]
    """Everything else. It is copied whole."""

    @property
    def entries(self) -> dict[str, Any]:
        return self.moments | self.other

    @property
    def arrays(self) -> dict[str, torch.Tensor]:
        """What moves between devices with the master. A scalar stays where the optimizer put it."""
        return {key: value for key, value in self.entries.items() if torch.is_tensor(value) and value.dim()}


class UpdateRule(ABC):
    """Owns the inner optimizer's state for each cohort, and makes the calls of its ``step``."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    @property
    @abstractmethod
    def can_split(self) -> bool:
        """Whether a cohort may hold a part of a tensor, or several tensors. If not, each tensor gets its own."""

    @property
    @abstractmethod
    def can_merge(self) -> bool:
        """Whether cohorts with the same param group and step count may be united."""

    @abstractmethod
    def check_selection(self, selected: Selected) -> None:
        """Raises ``UnsupportedError`` unless these parts would train exactly as they do unsharded."""

    @abstractmethod
    def check_rates(self, rates: Rates) -> None:
        """Raises ``UnsupportedError`` unless the optimizer would follow ``lr_scale`` and ``thaw_warmup_steps``."""

    @abstractmethod
    def state_of(self, cohort: Cohort) -> RuleState: ...

    @abstractmethod
    def classify(self, entries: Mapping[str, Any], master: torch.Tensor) -> RuleState:
        """The reverse of ``RuleState.entries``."""

    @abstractmethod
    def update_state(self, cohort: Cohort, entries: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def forget(self, cohort: Cohort) -> None: ...

    @abstractmethod
    def batches(self, cohorts: Sequence[Cohort]) -> list[list[Cohort]]:
        """Divides the active cohorts, including those that are empty on this rank, among the calls of ``step``."""

    @abstractmethod
    def step(self, gradients: Gradients, scale: float, rates: Rates) -> None:
        """Updates one batch's masters with ``gradients`` times ``scale``. Their memory is reused afterwards."""
