"""Row restrictions: the record, on the model itself, that only some rows of a parameter may train.

They live on the module that owns the parameter. There they survive wrapping, ``deepcopy`` and a second ``initialize``,
none of which may turn a few trainable rows into a whole trainable tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from torch import nn

from ..errors import SelectionError
from ..selection import Catalog, Rows, RowsByName, TensorInfo
from .requires_grad import set_flag

_ROWS = "_deepspeed_ext_rows"


class RecordedSelection:
    """Reads and writes the selection as the model records it: in ``requires_grad`` flags and row restrictions."""

    def __init__(self, model: nn.Module, catalog: Catalog, params: Mapping[str, nn.Parameter]) -> None:
        self._model = model
        self._tensors = [(tensor, params[name]) for name, tensor in catalog.tensors.items() if tensor.can_train]
        self._restrictions: dict[str, tuple[Rows, Rows]] = {}  # the rows, and all rows at the time
        by_name = {name: tensor for tensor in catalog.tensors.values() for name in tensor.names}
        for name, restriction in _restrictions(model).items():
            if name in by_name:
                self._restrictions[by_name[name].name] = restriction

    @classmethod
    def of(cls, model: nn.Module) -> RecordedSelection:
        return cls(model, Catalog.of(model), dict(model.named_parameters()))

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

    def restore(self, flagged: Collection[str], restrictions: RowsByName) -> None:
        """Set all flags and restrictions. A restriction may outlive its flag."""
        self.write({tensor.name: restrictions.get(tensor.name, tensor.all_rows) for tensor, _ in self._tensors})
        for tensor, param in self._tensors:
            set_flag(param, tensor.name in flagged)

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


def _restrictions(model: nn.Module) -> dict[str, tuple[Rows, Rows]]:
    modules: Iterable[tuple[str, nn.Module]] = model.named_modules()
    return {
        f"{path}.{key}" if path else key: restriction
        for path, module in modules
        for key, restriction in vars(module).get(_ROWS, {}).items()
        if module._parameters.get(key) is not None
    }
