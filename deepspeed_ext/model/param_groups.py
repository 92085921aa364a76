"""Noticing param groups that are added to the inner optimizer, and parameters that are put into one, in mid-run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..compat import full_shape, is_sharded
from ..distributed.comparing import ToCompare
from ..errors import SwitchError, UnsupportedError
from ..selection import Catalog, TensorInfo
from ..state.placement import suits_muon

GroupOf = Callable[[str, nn.Parameter], int | None]


@dataclass(frozen=True)
class GroupChanges:
    count: int
    members: dict[TensorInfo, int]
    """The group into which each of these tensors has been put."""

    def to_compare(self) -> ToCompare:
        moves = {tensor.name: f"put into param group {index}" for tensor, index in self.members.items()}
        return {"the number of param groups": str(self.count), **moves}


class GroupWatcher:
    """Remembers the groups as the engine knows them. We keep them empty, so any parameter in one is a new request."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.accept()

    def changed(self) -> bool:
        groups = self._optimizer.param_groups
        listed = self._taken or any(group["params"] for group in groups)
        return bool(listed) or len(groups) != len(self._known) or self._reordered()

    def take_last_group(self) -> None:
        """Empty a new group now. Released parameters all compare equal, so Lightning would find any other in it."""
        group = self._optimizer.param_groups[-1]
        self._taken |= dict.fromkeys(filter(is_sharded, group["params"]), len(self._optimizer.param_groups) - 1)
        group["params"] = [param for param in group["params"] if param not in self._taken]

    def changes(self, catalog: Catalog) -> GroupChanges:
        count = len(self._optimizer.param_groups)
        if count < len(self._known) or self._reordered():
            raise SwitchError(
                "param groups have been removed or reordered, and each parameter knows its group by position. Put "
                "them back; a group that is no longer needed can stay empty"
            )
        taken = {catalog.of_param[p]: to for p, to in self._taken.items() if to < count and p in catalog.of_param}
        return GroupChanges(count, taken | members_of(self._optimizer, catalog))

    def accept(self) -> None:
        self._taken: dict[nn.Parameter, int] = {}
        self._known = list(self._optimizer.param_groups)
        for group in self._known:
            group["params"] = []

    def _reordered(self) -> bool:
        # The optimizer's own load_state_dict replaces the dicts, which is no change of order.
        positions = {id(group): index for index, group in enumerate(self._known)}
        return any(positions.get(id(group), index) != index for index, group in enumerate(self._optimizer.param_groups))


def members_of(optimizer: torch.optim.Optimizer, catalog: Catalog) -> dict[TensorInfo, int]:
    """The group of each parameter that the optimizer lists."""
    members = {}
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if param not in catalog.of_param:
                raise UnsupportedError(
                    f"param group {index} holds a tensor of shape {tuple(full_shape(param))} that is not a "
                    "parameter of the model; build the optimizer after the last change to the model's modules"
                )
            members[catalog.of_param[param]] = index
    return members


def default_group(tensor: TensorInfo, groups: list[dict[str, Any]]) -> int:
    """The group for a tensor that the optimizer was not given. A vector goes where there is no weight decay."""
    is_matrix, use_muon = len(tensor.shape) > 1, suits_muon(tensor)

    def misfit(group: dict[str, Any]) -> tuple[bool, ...]:
        # A group with a rank is GaLore's, which projects only matrices.
        for_matrices = (False, False) if is_matrix else ("rank" in group, bool(group.get("weight_decay")))
        return bool(group.get("use_muon", use_muon)) != use_muon, *for_matrices

    return min(range(len(groups)), key=lambda index: misfit(groups[index]))
