"""A switch as plain data. Making one changes nothing and needs no process group."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ..distributed.comparing import ToCompare
from ..errors import SwitchError, name_some
from ..model.foreign_hooks import refuse_axolotl_masks
from ..model.index import ModelIndex
from ..model.param_groups import GroupOf
from ..selection import Selected, TensorInfo, describe, intersect, labels, subtract
from ..state.cohort_store import Fate
from ..state.update_rule import UpdateRule


@dataclass(frozen=True)
class Change:
    """What a switch did, as parameter names, with rows or columns in brackets. False if it did nothing."""

    joined: tuple[str, ...] = ()
    """Now trainable, with fresh state."""
    resumed: tuple[str, ...] = ()
    """Now trainable, with the state that was kept or parked."""
    left: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.joined or self.resumed or self.left)


@dataclass(frozen=True)
class Plan:
    """The next trainable set, and how each part of the difference gets or loses its state."""

    target: Selected
    on_freeze: Fate = "drop"
    leaving: Selected = field(default_factory=dict)
    resuming: Selected = field(default_factory=dict)
    joining: Selected = field(default_factory=dict)
    groups: Mapping[TensorInfo, int] = field(default_factory=dict)
    """The param group of each tensor that joins."""
    redivided: Collection[TensorInfo] = ()
    """The tensors whose state cannot be divided to fit their new parts. It is all dropped, kept state too."""

    @property
    def dropped(self) -> Selected:
        """What leaves and loses its state."""
        return {t: part for t, part in self.leaving.items() if self.on_freeze == "drop" or t in self.redivided}

    def __bool__(self) -> bool:
        return bool(self.leaving or self.resuming or self.joining)

    def change(self) -> Change:
        return Change(*(tuple(labels(parts)) for parts in (self.joining, self.resuming, self.leaving)))

    def to_compare(self) -> ToCompare:
        joins = (f"train in group {self.groups[tensor]}" for tensor in self.joining)
        return {
            **parts_to_compare(self.leaving, f"freeze and {self.on_freeze}"),
            **parts_to_compare(self.resuming, "train"),
            **dict(zip(parts_to_compare(self.joining, ""), joins, strict=True)),
        }


def make_plan(
    index: ModelIndex,
    target: Selected,
    active: Selected,
    with_state: Selected,
    on_freeze: Fate,
    group_of: GroupOf | None,
    redivided: Collection[TensorInfo] = (),
) -> Plan:
    """``with_state`` is what is frozen and still has optimizer state."""
    staying = {tensor: part for tensor, part in target.items() if tensor not in redivided}
    thawing = subtract(target, intersect(active, staying))
    with_state = {tensor: part for tensor, part in with_state.items() if tensor not in redivided}
    joining = subtract(thawing, with_state)
    groups = {tensor: index.group_for(tensor, group_of) for tensor in joining}
    return Plan(
        target, on_freeze, subtract(active, staying), intersect(thawing, with_state), joining, groups, redivided
    )


def refuse_empty(target: Selected, active: Selected) -> None:
    if not target:
        frozen = f", since it freezes {describe(active)}" if active else ""
        raise SwitchError(f"the trainable set would be empty{frozen}; at least one parameter must train")


def check_trainable(rule: UpdateRule, selected: Selected) -> None:
    """Raises if this selection could not be trained exactly."""
    rule.check_selection(selected)
    refuse_axolotl_masks(selected)


def parts_to_compare(selected: Selected, fate: str) -> dict[str, str]:
    return {tensor.name + ("" if part.is_whole else part.exact_text()): fate for tensor, part in selected.items()}


def describe_difference(target: Selected, active: Selected) -> str:
    return name_some(labels(subtract(target, active)) + labels(subtract(active, target)))
