"""The selection sources, which say what should train now: the flags, or an explicit choice. A schedule is the third.

A choice that depends on the step or on gradient norms belongs in ``schedules/``. Any other is a subclass of
``SelectionSource``, which ``startup.py`` or a call in ``training/calls.py`` puts into a ``Proposal``.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ..config.block import ExtConfig
from ..distributed.comparing import ToCompare
from ..errors import SwitchError
from ..model.index import ModelIndex
from ..model.param_groups import GroupOf
from ..runtime.window import GradientWindow
from ..schedules import Experts, Norms, PartOf, Phase
from ..selection import Selected, TensorInfo, describe, subtract, unite
from ..state.cohort_store import Fate
from .plan import describe_difference, parts_to_compare


@dataclass(frozen=True)
class Proposal:
    """What one rank asks the ``Switcher`` for."""

    target: Selected | None = None
    """The next trainable set, or None for no switch."""
    source: SelectionSource | None = None
    """The source that takes over once the switch has worked."""
    on_freeze: Fate | None = None
    group_of: GroupOf | None = None
    to_compare: ToCompare = field(default_factory=dict)
    """What the ranks must agree on beside the plan."""
    then: Callable[[], None] | None = None
    """Further work for when they have agreed."""


class SelectionSource(ABC):
    """An engine has one at a time. No method communicates."""

    is_schedule = False
    """If true, the source decides by the step count, and overrides whatever a script does to the flags."""

    def __init__(self, index: ModelIndex, config: ExtConfig) -> None:
        self._index, self._config = index, config
        self._baseline: Selected = {}

    @abstractmethod
    def wanted(self, step: int) -> Selected:
        """What should train in this step. The answer is checked in a vote, so it may raise."""

    @abstractmethod
    def propose(self, active: Selected, window: GradientWindow, step: int, before_update: bool) -> Proposal:
        """The switch that the training loop makes by itself, before a forward or else ``before_update``."""

    def take_over(self, target: Selected) -> SelectionSource:
        """The source's switch has worked. Returns the source that decides from now on."""
        return self

    def to_compare(self) -> ToCompare:
        """The settings that must be equal on all ranks when the source is installed."""
        return {}

    def phase(self, step: int, active: Selected) -> Phase:
        """What the log calls the set that trains in this step."""
        return Phase(describe(active, limit=3), active)

    @property
    def baseline(self) -> Selected:
        """What a new schedule's ``auto`` would cover, if the flags do not tell."""
        return self._baseline

    @abstractmethod
    def follow_model(self, added: Collection[TensorInfo]) -> None:
        """Tensors have been added, removed, renamed or resized."""

    @abstractmethod
    def follow_load(self, baseline: Selected, trainable: Selected) -> None:
        """A load has replaced the trainable set. ``baseline`` is that of the saved run's schedule, if it had one."""

    @abstractmethod
    def observe(self, step: int, norms: Norms) -> None:
        """A step has been applied, with gradients of these norms."""

    def watched(self, step: int) -> list[PartOf]:
        """The parts of tensors whose own gradient norms ``observe`` needs."""
        return []

    @property
    def experts(self) -> Experts | None:
        """The schedule, if it chooses by what the routers do. It trains nothing at first."""
        return None

    def enforce(self, active: Selected) -> None:  # noqa: B027
        """Undoes changes to the flags, if the source owns them."""

    def restart(self) -> None:  # noqa: B027
        """A load has moved the run to another step."""

    def hand_back(self, active: Selected) -> None:  # noqa: B027
        """The engine is being destroyed, and another may be built on the model."""

    def _carried_over(self, selected: Selected, added: Collection[TensorInfo]) -> Selected:
        flagged = self._index.flags.read().items() if added else ()
        return self._index.catalog.carried_over(selected) | {
            tensor: part for tensor, part in flagged if tensor in added
        }


class FromFlags(SelectionSource):
    """Trains what requires a gradient. Inside a window a freeze waits for the step, and a thaw is refused."""

    _loaded: Selected
    """The flags as a load left them, while there is a baseline."""

    def wanted(self, step: int) -> Selected:
        return self._index.flags.read()

    def propose(self, active: Selected, window: GradientWindow, step: int, before_update: bool) -> Proposal:
        if (wanted := self.wanted(step)) == active:
            return Proposal()
        # A freeze that has to wait is not in the plan, yet it already changes this rank's backward.
        frozen = parts_to_compare(subtract(active, wanted), "freeze")
        # With everything frozen the model only passes gradients on, like a discriminator in the generator's step.
        if not wanted:
            return Proposal(to_compare=frozen)
        require_auto_refresh(self._config, f"requires_grad changed on {describe_difference(wanted, active)}")
        thawed, target = subtract(wanted, active), wanted
        if window.is_open or (before_update and any(tensor.param.grad is not None for tensor in thawed)):
            _refuse_thaw(thawed)
            # As in PyTorch, a frozen tensor is stepped only if it has a gradient.
            target = {
                t: part for t, part in active.items() if not before_update or t in wanted or t.param in window.received
            }
        elif window.forward_seen and not before_update:  # that forward may still send a gradient to what is frozen now
            target = self._index.catalog.ordered(unite(active, wanted))
        # As in PyTorch, what a flag freezes keeps its state.
        return Proposal(target, on_freeze=self._config.on_freeze or "rest", to_compare=frozen)

    @property
    def baseline(self) -> Selected:
        """After a load the flags hold only a schedule's last blocks. Other flags than those are a new selection."""
        return self._baseline if self._baseline and self._index.flags.read() == self._loaded else {}

    def follow_model(self, added: Collection[TensorInfo]) -> None:
        if self._baseline:
            self._baseline, self._loaded = (self._carried_over(own, added) for own in (self._baseline, self._loaded))

    def follow_load(self, baseline: Selected, trainable: Selected) -> None:
        self._baseline, self._loaded = baseline, trainable if baseline else {}

    def observe(self, step: int, norms: Norms) -> None:
        self._baseline, self._loaded = {}, {}


class ExplicitChoice(FromFlags):
    """A selection from ``set_trainable`` or the config. It is written to the flags, which decide from then on."""

    def __init__(
        self, index: ModelIndex, config: ExtConfig, selected: Selected, scope: Collection[TensorInfo] | None = None
    ) -> None:
        """With a ``scope``, the choice says nothing about the tensors outside it."""
        super().__init__(index, config)
        self._selected, self._scope = selected, scope

    def wanted(self, step: int) -> Selected:
        if self._scope is None:
            return self._selected
        others = {tensor: part for tensor, part in super().wanted(step).items() if tensor not in self._scope}
        return self._index.catalog.ordered(self._selected | others)

    def take_over(self, target: Selected) -> SelectionSource:
        self._index.record_selection(self._selected, self._scope)
        return FromFlags(self._index, self._config)


def require_auto_refresh(config: ExtConfig, event: str) -> None:
    if not config.auto_refresh:
        raise SwitchError(
            f"{event}, and auto_refresh is off; call engine.optimizer.refresh_trainable() between steps, "
            "or undo the change"
        )


def _refuse_thaw(thawed: Selected) -> None:
    if thawed:
        raise SwitchError(
            f"requires_grad was turned on for {describe(thawed)}, which the optimizer did not have when this "
            "accumulation window opened, so the gradient would be incomplete. Turn it off until after step(). If you "
            "call submodules and not the model, call refresh_trainable() after changing flags"
        )
