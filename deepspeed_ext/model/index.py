"""The model as its engine knows it."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..errors import SwitchError
from ..selection import Catalog, Selected, TensorInfo, union, whole
from ..state.inner_optimizer import lists_by_position
from ..state.placement import Placement, placement_of
from .changes import ModelChanges, ModelWatcher
from .history import TrainingHistory
from .param_groups import GroupChanges, GroupOf, GroupWatcher, default_group, members_of
from .provenance import mark_created, mark_trained, non_base_parts
from .restrictions import RecordedSelection
from .unlisted import Unlisted


class Listed(NamedTuple):
    """How the script gave a parameter to its optimizer."""

    group: int
    requires_grad: bool


class ModelIndex:
    """Owns the model's tensors by identity, with their names, shapes, param groups and flags. It never communicates."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Call it while the optimizer's groups still list their parameters. It changes nothing until ``start``."""
        self.model, self._optimizer = model, optimizer
        self.catalog = Catalog.of(model)
        self.flags = RecordedSelection(model, self.catalog)
        self.groups = members_of(optimizer, self.catalog)
        """The param group of each tensor that the optimizer has ever had, in the optimizer's order."""
        self.positional: dict[int, int] = {}
        """The number of members of each group in which the optimizer may find them by position."""
        self._find_positional_groups()
        self.given_names = {
            self.catalog.of_param[param]: name
            for group in optimizer.param_groups
            for param, name in zip(group["params"], group.get("param_names", ()), strict=False)
        }
        self.first_groups = len(optimizer.param_groups)
        self.listed = {tensor.name: Listed(group, tensor.param.requires_grad) for tensor, group in self.groups.items()}
        """The optimizer's parameters at ``initialize``, in its order. Plain DeepSpeed's checkpoints go by that."""
        self.non_base = non_base_parts(model, self.catalog)
        """The parts that may differ from the base model's: ever trainable, in the schedule, rewritten or new."""
        self.on_non_base: Callable[[Selected], None] = lambda _: None
        """Is told of the entries of ``non_base`` that have grown, before their new elements train."""
        self.history = TrainingHistory(model, self.catalog)

    def start(self, unlisted: Iterable[TensorInfo]) -> None:
        """Call it once the model is partitioned. ``unlisted`` require a gradient and are not to train."""
        self._unlisted = Unlisted(self.model, (tensor.param for tensor in unlisted))
        self._model_watcher, self._group_watcher = ModelWatcher(self.model), GroupWatcher(self._optimizer)
        self.flags.write({}, only=[tensor for tensor in self.catalog if not tensor.can_train])

    def stop(self) -> None:
        """Gives the flags and the parameters back, since another engine may be built from the same optimizer."""
        self._unlisted.give_back(self._unlisted.params)
        groups = self._optimizer.param_groups
        listed = {param for group in groups for param in group["params"]}
        for tensor, index in self.groups.items():
            if tensor.param not in listed and index < len(groups):
                groups[index]["params"].append(tensor.param)

    @property
    def modules(self) -> Sequence[nn.Module]:
        return self._model_watcher.modules

    @property
    def unlisted(self) -> Selected:
        return whole(tensor for tensor in self.catalog if tensor.param in self._unlisted.params)

    # What trains

    def group_for(self, tensor: TensorInfo, group_of: GroupOf | None = None) -> int:
        if tensor in self.groups:
            return self.groups[tensor]
        groups, chosen = self._optimizer.param_groups, group_of(tensor.name, tensor.param) if group_of else None
        if chosen is None:
            chosen = default_group(tensor, groups)
        elif isinstance(chosen, bool) or not hasattr(chosen, "__index__") or not 0 <= chosen < len(groups):
            raise SwitchError(f"group_of gave {chosen!r:.80} for {tensor.name}; the groups are 0 to {len(groups) - 1}")
        if (index := operator.index(chosen)) in self.positional:
            raise SwitchError(
                f"{tensor.name} cannot join param group {index}, whose lists have no item for it. Give it to the "
                "optimizer from the start, or in a new group by add_param_group"
            )
        return index

    def record_selection(self, selected: Selected, scope: Collection[TensorInfo] | None = None) -> None:
        """Writes a selection to the flags. With a ``scope``, the tensors outside it stay as they are."""
        self.flags.write(selected, scope)
        self._unlisted.forget(tensor.param for tensor in (self.catalog if scope is None else scope))

    def record_switch(self, target: Selected, joining: Mapping[TensorInfo, int]) -> None:
        """``joining`` has the param group of each tensor that has got fresh state."""
        self.groups |= joining
        self._unlisted.forget(tensor.param for tensor in target)
        self.mark_non_base({tensor: target[tensor] for tensor in joining})
        mark_trained(self.model, (tensor.name for tensor in joining))

    def restore(
        self, flagged: Collection[TensorInfo], restrictions: Selected, groups: Mapping[TensorInfo, int], reorders: bool
    ) -> None:
        """Takes over a checkpoint's records. Membership of a group added in mid-run ends, unless ``groups`` has it.

        ``reorders`` says that ``groups`` is in the optimizer's order.
        """
        self.flags.restore(flagged, restrictions)
        count = min(len(self._optimizer.param_groups), self.first_groups)
        self.groups = {tensor: index for tensor, index in self.groups.items() if index < count}
        self.positional = {index: size for index, size in self.positional.items() if index < count}
        self._append({t: index for t, index in groups.items() if reorders or self.groups.get(t) != index})
        self._group_watcher.accept()

    def mark_non_base(self, selected: Selected) -> None:
        known = {tensor: self.non_base[tensor] for tensor in selected if tensor in self.non_base}
        grown = {t: part for t, part in union([known, selected], widen=True).items() if part != known.get(t)}
        self.non_base |= grown
        mark_created(self.model, (tensor.name for tensor in grown))
        self.on_non_base(grown)

    # Changes that the script makes

    def model_changed(self) -> bool:
        return self._model_watcher.changed()

    def model_changes(self) -> ModelChanges:
        return self._model_watcher.changes()

    def reread(self) -> None:
        """Reads the model again. A parameter that stays keeps its ``TensorInfo``, whatever its name and shape."""
        known, old_names = self.catalog.of_param, {tensor: tensor.name for tensor in self.groups}
        fresh = Catalog.of(self.model)
        for tensor in fresh:
            vars(known.get(tensor.param, tensor)).update(vars(tensor))
        self.catalog = catalog = Catalog(known.get(tensor.param, tensor) for tensor in fresh)
        # A replacement takes over the group of the parameter whose name it has.
        before, self.groups = self.groups, {}
        for tensor, group in before.items():
            for heir in (tensor, catalog.tensors.get(old_names[tensor])):
                if heir is not None and heir in catalog and (heir is tensor or heir not in before):
                    self.groups[heir] = group
        self.non_base = {
            tensor: part if part.shape == tensor.shape else tensor.whole
            for tensor, part in self.non_base.items()
            if tensor in catalog
        }
        self.flags = RecordedSelection(self.model, catalog)
        self.history.follow_model(catalog)
        self._model_watcher.accept()

    def add_group(self, group: dict[str, Any]) -> None:
        """The ranks compare their groups in the next vote on a switch."""
        self._optimizer.add_param_group(group)
        self._unlisted.give_back(self._optimizer.param_groups[-1]["params"])
        self._group_watcher.take_last_group()

    def group_changes(self) -> GroupChanges | None:
        return self._group_watcher.changes(self.catalog) if self._group_watcher.changed() else None

    def accept_groups(self, changes: GroupChanges) -> None:
        self._append({t: index for t, index in changes.members.items() if self.groups.get(t) != index})
        self._unlisted.give_back(tensor.param for tensor in changes.members)
        self._group_watcher.accept()

    def _append(self, members: Mapping[TensorInfo, int]) -> None:
        self.groups = {tensor: index for tensor, index in self.groups.items() if tensor not in members} | dict(members)
        self._find_positional_groups()

    def _find_positional_groups(self) -> None:
        if placement_of(self._optimizer) is Placement.EVERY_RANK or getattr(
            self._optimizer, "per_tensor_update", False
        ):
            for index, count in Counter(self.groups.values()).items():
                if lists_by_position(self._optimizer, self._optimizer.param_groups[index], count):
                    self.positional.setdefault(index, count)
