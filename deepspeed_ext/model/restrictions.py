"""Row restrictions: the record, on the model itself, that only some rows of a parameter may train.

Nothing may turn a few trainable rows into a whole trainable tensor. So a record is on the Parameter, where it survives
a new name or owner. The modules that own the Parameter hold the same record, since ``deepcopy`` and some loaders
replace a Parameter and drop its attributes.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..errors import SelectionError
from ..selection import Catalog, Rows, RowsByName, TensorInfo
from .plain_optimizers import refuse_marked, refuse_recorded
from .requires_grad import set_flag

_ROWS = "_deepspeed_ext_rows"
_WATCH = "_deepspeed_ext_rows_watch"

Record = dict[str, Any]
"""The rows, and how many the tensor had then. It is plain data, for ``torch.save``, and is emptied to lift it."""


class RecordedSelection:
    """Reads and writes the selection as the model records it: in ``requires_grad`` flags and row restrictions."""

    def __init__(self, model: nn.Module, catalog: Catalog, params: Mapping[str, nn.Parameter]) -> None:
        self._model = model
        self._tensors = [(tensor, params[name]) for name, tensor in catalog.tensors.items() if tensor.can_train]
        self._untrainable = {name: params[name] for name, tensor in catalog.tensors.items() if not tensor.can_train}
        records, self._stranded = _find_records(model)
        self._records = {tensor.name: records[param] for tensor, param in self._tensors if param in records}
        self._rows = {name: Rows.of(record["rows"]) for name, record in self._records.items()}

    @classmethod
    def of(cls, model: nn.Module) -> RecordedSelection:
        return cls(model, Catalog.of(model), dict(model.named_parameters()))

    @property
    def restrictions(self) -> RowsByName:
        """The rows that a thaw by flag would bring back, for each tensor that is not to train whole."""
        return dict(self._rows)

    def read(self, check_sizes: bool = True) -> RowsByName:
        """What the flags ask for."""
        wanted = {tensor.name: tensor.all_rows for tensor, param in self._tensors if param.requires_grad}
        for name, rows in self._rows.items():
            if name in wanted:
                if check_sizes and len(wanted[name]) != (length := self._records[name]["length"]):
                    raise SelectionError(
                        f"{name} had {length} rows when {rows} were selected and now has {len(wanted[name])}; "
                        "call set_trainable after the resize"
                    )
                wanted[name] = rows
        for name, (module, _) in self._stranded.items() if check_sizes else ():
            if any(param.requires_grad for param in module.parameters()):
                raise SelectionError(
                    f"rows of {name} were selected, and it has since been replaced by other parameters, as by "
                    "weight_norm. Select their rows with set_trainable"
                )
        return wanted

    def write(self, selected: RowsByName, only: set[str] | None = None) -> None:
        """Make the flags and restrictions of all tensors, or of the named ones, say ``selected``."""
        covered = set()
        for tensor, param in self._tensors:
            if only is None or tensor.name in only:
                rows = selected.get(tensor.name)
                set_flag(param, rows is not None)
                self._restrict(tensor, param, None if rows == tensor.all_rows else rows)
                covered.add(param)
        for name, (module, record) in list(self._stranded.items()):
            if not covered.isdisjoint(module.parameters()):
                record.clear()
                del self._stranded[name]
        self.freeze_untrainable(only)

    def freeze_untrainable(self, only: set[str] | None = None) -> None:
        """Autograd would add up a whole gradient for a quantized tensor that has its flag set."""
        for name, param in self._untrainable.items():
            if only is None or name in only:
                set_flag(param, False)

    def restore(self, flagged: Collection[str], restrictions: RowsByName) -> None:
        """Set all flags and restrictions. A restriction may outlive its flag."""
        self.write({tensor.name: restrictions.get(tensor.name, tensor.all_rows) for tensor, _ in self._tensors})
        for tensor, param in self._tensors:
            set_flag(param, tensor.name in flagged)

    def _restrict(self, tensor: TensorInfo, param: nn.Parameter, rows: Rows | None) -> None:
        if rows is None and tensor.name not in self._rows:
            return
        # An owner that is outside this model shares the record, and so follows the change.
        record = self._records.pop(tensor.name, {})
        record.clear()
        self._rows.pop(tensor.name, None)
        vars(param).pop(_ROWS, None)
        if rows is not None:
            record.update(rows=list(rows.intervals()), length=len(tensor.all_rows))
            self._records[tensor.name], self._rows[tensor.name], vars(param)[_ROWS] = record, rows, record
            _watch_restrictions()
            for name in tensor.names:
                path, _, key = name.rpartition(".")
                _tell_owner(self._model.get_submodule(path), key, param)


def restricted_names(model: nn.Module) -> list[str]:
    """The trainable parameters of which only some rows were selected."""
    records, stranded = _find_records(model)
    return [*(name for name, param in model.named_parameters() if param in records and param.requires_grad), *stranded]


@functools.cache
def _watch_restrictions() -> None:
    """The hooks are global, so a process gets them only with its first restriction."""
    register_module_parameter_registration_hook(_tell_owner)
    refuse_marked(_ROWS, _describe)


def _describe(param: nn.Parameter, record: Record | None = None) -> str:
    rows = Rows.of((record or vars(param)[_ROWS])["rows"])
    return f"only the rows {rows} of a tensor of shape {list(param.shape)} were selected"


def _restricted(module: nn.Module, ids: set[int]) -> str | None:
    for key, record in vars(module).get(_ROWS, {}).items():
        if record and (param := dict.get(module._parameters, key)) is not None and id(param) in ids:
            return _describe(param, record)
    return None


def _tell_owner(module: nn.Module, key: str, param: nn.Parameter | None) -> None:
    if record := getattr(param, "__dict__", {}).get(_ROWS):
        vars(module).setdefault(_ROWS, {})[key] = record
        refuse_recorded(module, _WATCH, _restricted)
    elif param is not None and (inherited := vars(module).get(_ROWS, {}).get(key)):
        vars(module)[_ROWS][key] = dict(inherited)  # the Parameter that it replaces may live on, as when a tie is cut


def _find_records(model: nn.Module) -> tuple[dict[nn.Parameter, Record], dict[str, tuple[nn.Module, Record]]]:
    """Each parameter's record, and the stranded ones: those of a tensor that its module now computes from others."""
    records = {param: vars(param)[_ROWS] for param in model.parameters() if vars(param).get(_ROWS)}
    without_parameter = {}
    for name, module, key, record in _records_of_modules(model):
        if (param := dict.get(module._parameters, key)) is not None:
            if param not in records:
                is_taken = any(record is other for other in records.values())
                records[param] = dict(record) if is_taken else record
            vars(param)[_ROWS] = vars(module)[_ROWS][key] = records[param]
            _watch_restrictions()
            refuse_recorded(module, _WATCH, _restricted)
        elif key in vars(module) or hasattr(type(module), key):
            without_parameter[name] = (module, record)
    held = set(map(id, records.values()))
    return records, {name: found for name, found in without_parameter.items() if id(found[1]) not in held}


def _records_of_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Record]]:
    for path, module in model.named_modules():
        for key, record in list(vars(module).get(_ROWS, {}).items()):
            if record:
                yield f"{path}.{key}" if path else key, module, key, record
