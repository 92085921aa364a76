"""A switch as plain data. Making one changes nothing and needs no process group."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from ..distributed.comparing import ToCompare, digest
from ..errors import SwitchError, UnsupportedError
from ..model.foreign_hooks import refuse_axolotl_masks
from ..model.param_groups import GroupOf, members_of
from ..selection import Catalog, RowsByName, intersect, subtract
from ..state.cohort_store import Fate
from ..state.optimizer_traits import is_elementwise


@dataclass(frozen=True)
class Change:
    """What a switch did, as parameter names, with rows in brackets. False if it did nothing."""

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

    target: RowsByName
    on_freeze: Fate = "drop"
    leaving: RowsByName = field(default_factory=dict)
    resuming: RowsByName = field(default_factory=dict)
    joining: RowsByName = field(default_factory=dict)
    groups: Mapping[str, int] = field(default_factory=dict)
    """The param group of each tensor that joins."""

    @classmethod
    def between(cls, before: RowsByName, target: RowsByName) -> Plan:
        """The bare difference, for a model that has no optimizer yet."""
        return cls(target, leaving=subtract(before, target), joining=subtract(target, before))

    def __bool__(self) -> bool:
        return bool(self.leaving or self.resuming or self.joining)

    def change(self, catalog: Catalog) -> Change:
        return Change(*(tuple(catalog.labels(part)) for part in (self.joining, self.resuming, self.leaving)))

    def to_compare(self, catalog: Catalog) -> ToCompare:
        return {
            **rows_to_compare(catalog, self.leaving, f"freeze and {self.on_freeze}"),
            **rows_to_compare(catalog, self.resuming, "train"),
            **{
                subject: f"train in group {self.groups[name]}"
                for name, subject in zip(self.joining, rows_to_compare(catalog, self.joining, ""), strict=True)
            },
        }


def rows_to_compare(catalog: Catalog, selected: RowsByName, fate: str) -> ToCompare:
    labels = catalog.labels(selected)
    # A shortened label does not tell all rows.
    return {
        f"{label}#{digest(rows.edges)}" if label.endswith("...]") else label: fate
        for label, rows in zip(labels, selected.values(), strict=True)
    }


def check_row_support(optimizer: torch.optim.Optimizer, catalog: Catalog, selected: RowsByName) -> None:
    partial = {name: rows for name, rows in selected.items() if rows != catalog.tensors[name].all_rows}
    if partial and not is_elementwise(optimizer):
        raise UnsupportedError(
            f"training rows ({catalog.describe(partial)}) needs an optimizer that updates each element on "
            f"its own, such as AdamW or SGD, and {type(optimizer).__name__} is not known to. If it does, "
            "give it the attribute `elementwise_update = True`"
        )


class Listed(NamedTuple):
    group: int
    requires_grad: bool


class Planner:
    """Owns the model's names and shapes, and the param group of each tensor. It makes plans on this rank alone."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Call it while the optimizer's groups still list their parameters."""
        self.model = model
        self.catalog = Catalog.of(model)
        self.params = dict(model.named_parameters())
        self.optimizer = optimizer
        self.groups = members_of(optimizer, self.params)
        self.listed = {name: Listed(group, self.params[name].requires_grad) for name, group in self.groups.items()}
        """What the script gave the optimizer, in its order."""

    def reread(self) -> dict[str, str]:
        """Follow changes to the model. Returns the present name of each parameter that stays, by its old name."""
        self.catalog, before, self.params = Catalog.of(self.model), self.params, dict(self.model.named_parameters())
        names = {param: name for name, param in self.params.items()}
        renamed = {name: names[param] for name, param in before.items() if param in names}
        # A replacement takes over the group of the parameter whose name it has.
        self.groups = {name: group for name, group in self.groups.items() if name in self.params} | {
            renamed[name]: group for name, group in self.groups.items() if name in renamed
        }
        return renamed

    def plan(
        self,
        target: RowsByName,
        active: RowsByName,
        frozen_with_state: RowsByName,
        on_freeze: Fate,
        group_of: GroupOf | None = None,
    ) -> Plan:
        if not target:
            frozen = f", since it freezes {self.catalog.describe(active)}" if active else ""
            raise SwitchError(f"the trainable set would be empty{frozen}; at least one parameter must train")
        thawing = subtract(target, active)
        joining = subtract(thawing, frozen_with_state)
        self.check(target)
        return Plan(
            target=target,
            on_freeze=on_freeze,
            leaving=subtract(active, target),
            resuming=intersect(thawing, frozen_with_state),
            joining=joining,
            groups={name: self._group(name, group_of) for name in joining},
        )

    def check(self, selected: RowsByName) -> None:
        """Raise if this selection could not be trained exactly."""
        check_row_support(self.optimizer, self.catalog, selected)
        refuse_axolotl_masks(selected, self.catalog, self.params)

    def _group(self, name: str, group_of: GroupOf | None) -> int:
        if name in self.groups:
            return self.groups[name]
        groups = self.optimizer.param_groups
        chosen = group_of(name, self.params[name]) if group_of else None
        if chosen is not None:
            if isinstance(chosen, bool) or not hasattr(chosen, "__index__") or not 0 <= chosen < len(groups):
                raise SwitchError(f"group_of gave {chosen!r:.80} for {name}; the groups are 0 to {len(groups) - 1}")
            return operator.index(chosen)
        if len(self.catalog.tensors[name].shape) > 1:
            return 0
        return next((index for index, group in enumerate(groups) if not group.get("weight_decay")), 0)
