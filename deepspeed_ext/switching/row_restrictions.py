"""What a selection leaves on the model: flags, row restrictions and, before ``initialize``, a note for the engine.

Restrictions live on the module that owns the parameter. There they survive wrapping, ``deepcopy`` and a second
``initialize``, none of which may turn a few trainable rows into a whole trainable tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from ..errors import ConfigError, SelectionError
from ..schedules import ScheduleSource
from ..selection import Catalog, Rows, RowsByName, TensorInfo
from ..state.shard import set_flag
from .plan import GroupOf

_ROWS = "_deepspeed_ext_rows"
_REQUEST = "_deepspeed_ext_request"


@dataclass(frozen=True)
class Request:
    """``set_trainable`` or ``set_schedule`` was called before ``initialize``."""

    selected: bool = False
    group_of: GroupOf | None = None
    schedule: ScheduleSource | None = None


class Marks:
    def __init__(self, model: nn.Module, catalog: Catalog, params: Mapping[str, nn.Parameter]) -> None:
        self._model = model
        self._tensors = [(tensor, params[name]) for name, tensor in catalog.tensors.items() if tensor.can_train]
        self._restrictions: dict[str, tuple[Rows, Rows]] = {}  # the rows, and all rows at the time
        by_name = {name: tensor for tensor in catalog.tensors.values() for name in tensor.names}
        for name, restriction in _restrictions(model).items():
            if name in by_name:
                self._restrictions[by_name[name].name] = restriction

    @property
    def restrictions(self) -> RowsByName:
        """The rows that a thaw by flag would bring back, for each tensor that is not to train whole."""
        return {name: rows for name, (rows, _) in self._restrictions.items()}

    def read(self, check_sizes: bool = True) -> RowsByName:
        """What the flags ask for."""
        wanted = {tensor.name: tensor.all_rows for tensor, param in self._tensors if param.requires_grad}
        for name, (rows, all_rows) in self._restrictions.items():
            if name in wanted:
                if check_sizes and wanted[name] != all_rows:
                    raise SelectionError(
                        f"{name} had {len(all_rows)} rows when {rows} were selected and now has {len(wanted[name])}; "
                        "call set_trainable after the resize"
                    )
                wanted[name] = rows
        return wanted

    def write(self, selected: RowsByName, only: set[str] | None = None) -> None:
        """Make the flags and restrictions of all tensors, or of the named ones, say ``selected``."""
        for tensor, param in self._tensors:
            name = tensor.name
            if only is not None and name not in only:
                continue
            rows = selected.get(name)
            set_flag(param, rows is not None)
            if name in self._restrictions:
                self._lift(tensor)
            if rows is not None and rows != tensor.all_rows:
                self._restrictions[name] = (rows, tensor.all_rows)
                table, key = self._table(name)
                table[key] = self._restrictions[name]

    def _lift(self, tensor: TensorInfo) -> None:
        del self._restrictions[tensor.name]
        for name in tensor.names:
            table, key = self._table(name)
            table.pop(key, None)

    def _table(self, name: str) -> tuple[dict[str, tuple[Rows, Rows]], str]:
        path, _, key = name.rpartition(".")
        return vars(self._model.get_submodule(path)).setdefault(_ROWS, {}), key


def restricted_names(model: nn.Module) -> list[str]:
    """The trainable parameters of which only some rows were selected."""
    return [name for name in _restrictions(model) if model.get_parameter(name).requires_grad]


def leave_request(model: nn.Module, request: Request) -> None:
    clear_requests(model)
    if request != Request():
        vars(model)[_REQUEST] = request


def find_request(model: nn.Module) -> Request | None:
    return next((vars(module)[_REQUEST] for module in model.modules() if _REQUEST in vars(module)), None)


def check_schedule_scope(target: nn.Module, model: nn.Module) -> None:
    if not set(target.parameters()).issuperset(model.parameters()):
        raise ConfigError(
            f"a schedule is for the whole model, and set_schedule was given its {type(target).__name__}. Give it the "
            "model, and name the blocks or freeze the rest"
        )


def check_waiting_schedules(model: nn.Module) -> None:
    for module in model.modules():
        if vars(module).get(_REQUEST, Request()).schedule is not None:
            check_schedule_scope(module, model)


def clear_requests(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_REQUEST, None)


def _restrictions(model: nn.Module) -> dict[str, tuple[Rows, Rows]]:
    modules: Iterable[tuple[str, nn.Module]] = model.named_modules()
    return {
        f"{path}.{key}" if path else key: restriction
        for path, module in modules
        for key, restriction in vars(module).get(_ROWS, {}).items()
        if module._parameters.get(key) is not None
    }
