"""Restrictions: the record, on the model itself, that only a part of a parameter may train.

Nothing may turn a few trainable rows into a whole trainable tensor. So a record is on the Parameter, where it survives
a new name or owner. The modules that own the Parameter hold the same record, since ``deepcopy`` and some loaders
replace a Parameter and drop its attributes.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..compat import own_parameter
from ..errors import SelectionError
from ..selection import Catalog, Part, Selected, TensorInfo
from .plain_optimizers import refuse_marked, refuse_recorded
from .requires_grad import set_flag

_ROWS = "_deepspeed_ext_rows"
_WATCH = "_deepspeed_ext_rows_watch"

Record = dict[str, Any]
"""The result of ``Part.to_record``. It is plain data, for ``torch.save``, and is emptied to lift it."""


class RecordedSelection:
    """Reads and writes the selection as the model records it: in ``requires_grad`` flags and restrictions."""

    def __init__(self, model: nn.Module, catalog: Catalog | None = None) -> None:
        self._model, self.catalog = model, catalog or Catalog.of(model)
        self._wholes = {tensor: tensor.whole for tensor in self.catalog if tensor.can_train}
        records, self._stranded = _find_records(model)
        self._records = {tensor: records[tensor.param] for tensor in self._wholes if tensor.param in records}
        self._parts = {tensor: Part.of_record(record, tensor.shape) for tensor, record in self._records.items()}

    @property
    def restrictions(self) -> Selected:
        """The part that a thaw by flag would bring back, for each tensor that is not to train whole."""
        return {tensor: part.with_shape(tensor.shape) for tensor, part in self._parts.items()}

    def read(self, check_sizes: bool = True) -> Selected:
        """What the flags ask for."""
        wanted = {tensor: part for tensor, part in self._wholes.items() if tensor.param.requires_grad}
        for tensor, part in self._parts.items():
            if tensor in wanted:
                if check_sizes and part.length != (length := Part(tensor.shape, part.indices, part.dim).length):
                    raise SelectionError(
                        f"{tensor.name} had {part.length} {part.noun} when {part} were selected and now has "
                        f"{length}; call set_trainable after the resize"
                    )
                wanted[tensor] = part.with_shape(tensor.shape)
        for name, (module, _) in self._stranded.items() if check_sizes else ():
            if any(param.requires_grad for param in module.parameters()):
                raise SelectionError(
                    f"rows or columns of {name} were selected, and it has since been replaced by other parameters, "
                    "as by weight_norm. Select their parts with set_trainable"
                )
        return wanted

    def write(self, selected: Selected, only: Collection[TensorInfo] | None = None) -> None:
        """Makes the flags and restrictions of all tensors, or of ``only`` some, say ``selected``."""
        covered = self.catalog if only is None else only
        for tensor in (t for t in covered if t.param.requires_grad or t in selected or t in self._parts):
            # Autograd would add up a whole gradient for a quantized tensor that has its flag set.
            part = selected.get(tensor) if tensor.can_train else None
            set_flag(tensor.param, part is not None)
            self._restrict(tensor, None if part is None or part.is_whole else part)
        for name, (module, record) in list(self._stranded.items()):
            if not {tensor.param for tensor in covered if tensor.can_train}.isdisjoint(module.parameters()):
                record.clear()
                del self._stranded[name]

    def restore(self, flagged: Collection[TensorInfo], restrictions: Selected) -> None:
        """Sets all flags and restrictions. A restriction may outlive its flag."""
        self.write(self._wholes | restrictions)
        for tensor in self._wholes:
            set_flag(tensor.param, tensor in flagged)

    def _restrict(self, tensor: TensorInfo, part: Part | None) -> None:
        if part is None and tensor not in self._parts:
            return
        # An owner that is outside this model shares the record, and so follows the change.
        record = self._records.pop(tensor, {})
        record.clear()
        self._parts.pop(tensor, None)
        vars(tensor.param).pop(_ROWS, None)
        if part is not None:
            record.update(part.to_record())
            self._records[tensor], self._parts[tensor], vars(tensor.param)[_ROWS] = record, part, record
            _watch_restrictions()
            for name in tensor.names:
                path, _, key = name.rpartition(".")
                _tell_owner(self._model.get_submodule(path), key, tensor.param)


def restricted_names(model: nn.Module) -> list[str]:
    """The trainable parameters of which only some rows or columns were selected."""
    records, stranded = _find_records(model)
    return [*(name for name, param in model.named_parameters() if param in records and param.requires_grad), *stranded]


@functools.cache
def _watch_restrictions() -> None:
    """The hooks are global, so a process gets them only with its first restriction."""
    register_module_parameter_registration_hook(_tell_owner)
    refuse_marked(_ROWS, _describe)


def _describe(param: nn.Parameter, record: Record | None = None) -> str:
    part = Part.of_record(record or vars(param)[_ROWS], param.shape)
    return f"only the {part.noun} {part} of a tensor of shape {list(param.shape)} were selected"


def _restricted(module: nn.Module, ids: set[int]) -> str | None:
    for key, record in vars(module).get(_ROWS, {}).items():
        if record and (param := own_parameter(module, key)) is not None and id(param) in ids:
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
        if (param := own_parameter(module, key)) is not None:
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
