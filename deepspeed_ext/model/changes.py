"""Noticing modules and parameters that are added to the model, or removed from it, after ``initialize``."""

from __future__ import annotations

import operator
import traceback
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.utils import stateless

from ..compat import full_shape, is_sharded
from ..distributed.comparing import ToCompare, digest
from ..errors import SwitchError, name_some
from ..selection.catalog import has_parameters
from .pending_requests import check_waiting_schedules


@dataclass(frozen=True)
class ModelChanges:
    """How the model differs from the one that the engine knows. Removed parameters go by their old names."""

    added: dict[str, nn.Parameter]
    removed: dict[str, nn.Parameter]
    modules: list[str]

    def __str__(self) -> str:
        return name_some(dict.fromkeys([*self.added, *self.removed]) or self.modules) or "a tie between parameters"

    def to_compare(self) -> ToCompare:
        return {
            **dict.fromkeys(self.modules, "add the module"),
            **dict.fromkeys(self.removed, "remove"),
            **{
                name: f"add {'partitioned' if is_sharded(param) else 'whole'} with shape {list(full_shape(param))}"
                for name, param in self.added.items()
            },
            # New parameters are broadcast, and new modules numbered, in this order.
            "the order of what is new": digest([*self.modules, *self.added]),
        }


def runs_on_stand_ins() -> bool:
    """Whether the parameters are swapped for the length of this call, which is no change to the model."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return True
    # functional_call leaves no other sign, and its stand-ins may be real parameters, such as a teacher's.
    return any(frame.f_globals is vars(stateless) for frame, _ in traceback.walk_stack(None))


class ModelWatcher:
    """Remembers the model's modules and parameters as the engine knows them. It looks at this rank's model only."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.accept()

    def changed(self) -> bool:
        """Whether parameters, or the modules that hold them, have changed. It is quick enough for every forward."""
        if self._reshaped():
            return True
        if len(members := self._members()) == len(self._held) and all(map(operator.is_, members, self._held)):
            return False
        if self._holders() != self._known_holders:
            return True
        self.accept()  # such as a loss function that a forward assigns; ZeRO need not know of it
        return False

    def changes(self) -> ModelChanges:
        params = dict(self._model.named_parameters())
        reshaped = self._reshaped()
        added = {name: param for name, param in params.items() if param not in self._names or param in reshaped}
        if plain := [name for name, param in added.items() if not isinstance(param, nn.Parameter)]:
            raise SwitchError(
                f"plain tensors have taken the place of {name_some(plain)}. To run the model with other weights, use "
                "torch.func.functional_call"
            )
        if self._shapes and (sharded := [name for name, param in added.items() if is_sharded(param)]):
            raise SwitchError(f"below stage 3, create the new parameters {name_some(sharded)} outside zero.Init")
        if hollow := [name for name, param in added.items() if param.is_meta or not full_shape(param).numel()]:
            raise SwitchError(
                f"the new parameters {name_some(hollow)} have no values. To copy a partitioned module, gather it "
                "first with deepspeed.zero.GatheredParameters"
            )
        check_waiting_schedules(self._model)
        present, old_modules = set(params.values()) - reshaped, set(self._known_holders.values())
        return ModelChanges(
            added=added,
            removed={name: param for param, name in self._names.items() if param not in present},
            modules=[name for name, m in self._holders().items() if isinstance(m, nn.Module) and m not in old_modules],
        )

    def accept(self) -> None:
        """Take the model as it is now for the known one."""
        self.modules = list(self._model.modules())
        self._names = {param: name for name, param in self._model.named_parameters()}
        self._shapes = {param: param.shape for param in self._names if not is_sharded(param)}
        self._held = self._members()  # so that no id in ``_known_holders`` is given to another object
        self._known_holders = self._holders()

    def _reshaped(self) -> set[nn.Parameter]:
        """transformers resizes a whole embedding by giving it other data. It counts as removed and added."""
        return {param for param, shape in self._shapes.items() if param.shape != shape}

    def _holders(self) -> dict[str, Any]:
        """Every parameter under each of its names, by id, and every module that has one in it or below it."""
        params = {name: id(param) for name, param in self._model.named_parameters(remove_duplicate=False)}
        return {name: module for name, module in self._model.named_modules() if has_parameters(module)} | params

    def _members(self) -> list[object]:
        tables = chain.from_iterable(map(operator.attrgetter("_modules", "_parameters"), self.modules))
        return list(chain.from_iterable(map(operator.methodcaller("values"), tables)))
