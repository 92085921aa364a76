"""Modules and parameters that are added to the model, or removed from it, after ``initialize``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.torch_autocast import init_autocast_params
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.partition_parameters import _init_external_params
from deepspeed.runtime.zero.utils import is_zero_param
from deepspeed.utils import z3_leaf_module
from deepspeed.utils.z3_leaf_module import apply_zero_leaf_module_config
from torch import nn

from ..distributed.agreement import Facts, digest
from ..errors import SwitchError, name_some
from ..selection import full_shape
from ..selection.catalog import has_parameters
from ..zero3.backend import Stock
from .row_restrictions import check_waiting_schedules


@dataclass(frozen=True)
class ModelChanges:
    added: dict[str, nn.Parameter]
    removed: dict[str, nn.Parameter]
    modules: list[str]

    def __str__(self) -> str:
        return name_some(dict.fromkeys([*self.added, *self.removed]) or self.modules) or "a tie between parameters"

    def facts(self) -> Facts:
        return {
            **dict.fromkeys(self.modules, "add the module"),
            **dict.fromkeys(self.removed, "remove"),
            **{
                name: f"add {'partitioned' if is_zero_param(param) else 'whole'} with shape {list(full_shape(param))}"
                for name, param in self.added.items()
            },
            # New parameters are broadcast, and new modules numbered, in this order.
            "the order of what is new": digest([*self.modules, *self.added]),
        }


class Structure:
    def __init__(self, engine: Any, zero: Stock) -> None:
        self._engine = engine
        self._zero = zero
        self._model: nn.Module = zero.module
        self._hooked = WeakSet(_outside_leaves(self._model))
        self._prepared = WeakSet(self._model.modules())
        self._convert = next(self._model.parameters()).convert_to_zero_parameters
        self._remember()

    def changed(self) -> bool:
        """Whether parameters, or the modules that hold them, have changed. Quick enough for every forward."""
        if list(map(id, self._members())) == self._ids:
            return False
        if self._holders() != self._known_holders:
            return True
        self._remember()  # such as a loss function that a forward assigns; ZeRO need not know of it
        return False

    def changes(self) -> ModelChanges:
        """What differs from the model that ZeRO knows. It does not communicate."""
        known, params = self._zero.param_names, dict(self._model.named_parameters())
        added = {name: param for name, param in params.items() if param not in known}
        if hollow := [name for name, param in added.items() if param.is_meta or not full_shape(param).numel()]:
            raise SwitchError(
                f"the new parameters {name_some(hollow)} have no values. To copy a partitioned module, gather it "
                "first with deepspeed.zero.GatheredParameters"
            )
        check_waiting_schedules(self._model)
        present, old_modules = set(params.values()), set(self._known_holders.values())
        return ModelChanges(
            added=added,
            removed={name: param for param, name in known.items() if param not in present},
            modules=[name for name, m in self._holders().items() if isinstance(m, nn.Module) and m not in old_modules],
        )

    def take_in(self, changes: ModelChanges) -> None:
        """Partition and hook what is new, with rank 0's values. Call it on every rank, once they have agreed."""
        engine, zero = self._engine, self._zero
        for module in self._model.modules():
            if module not in self._prepared:
                self._prepare_module(module)
        apply_zero_leaf_module_config(self._model, engine._config.zero_config.leaf_module)
        for module in _outside_leaves(self._model):
            if module not in self._hooked and has_parameters(module):
                self._hook(module)
            if z3_leaf_module(module):
                for param in module.parameters():
                    param.ds_z3_leaf_module = module  # type: ignore[attr-defined]
        self._forget(set(changes.removed.values()))
        for param in changes.added.values():
            self._partition(param)
        if engine.torch_autocast_enabled():
            init_autocast_params(
                engine, engine.torch_autocast_dtype(), engine.torch_autocast_lower_precision_safe_modules()
            )
        zero.param_names.clear()  # in place: the engine holds the same dict
        zero.param_names.update((param, name) for name, param in self._model.named_parameters())
        self._remember()

    def _remember(self) -> None:
        self.modules = list(self._model.modules())
        self._held = self._members()  # so that no id is given to another object
        self._ids = list(map(id, self._held))
        self._known_holders = self._holders()

    def _holders(self) -> dict[str, Any]:
        """Every parameter under each of its names, by id, and every module that has one in it or below it."""
        params = {name: id(param) for name, param in self._model.named_parameters(remove_duplicate=False)}
        return {name: module for name, module in self._model.named_modules() if has_parameters(module)} | params

    def _members(self) -> list[object]:
        return [
            member for module in self.modules for d in (module._modules, module._parameters) for member in d.values()
        ]

    def _prepare_module(self, module: nn.Module) -> None:
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(get_accelerator().current_device_name()))
        self._prepared.add(module)
        # A copy of a hooked module has its hooks, and functions that are tied to the original.
        offload = self._zero.parameter_offload
        zero_keys = {handle.id for handle in offload.forward_hooks + offload.backward_hooks}
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in zero_keys.intersection(hooks):
                del hooks[key]
        for attribute in ("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt", "_external_params"):
            vars(module).pop(attribute, None)
        _init_external_params(module)
        parameter_offload.ensure_zero_ordered_dict(module)

    def _hook(self, module: nn.Module) -> None:
        offload = self._zero.parameter_offload
        register = type(offload)._register_deepspeed_module
        # Stock's counter holds the id that it gave last, and its recursion would hook old children a second time.
        (counter,) = register.__defaults__
        counter[0] += 1
        offload._register_deepspeed_module = lambda child, count: None
        try:
            register(offload, module)
        finally:
            del offload._register_deepspeed_module
        self._hooked.add(module)

    def _partition(self, param: Any) -> None:
        zero, offload = self._zero, self._zero.parameter_offload
        dtype = zero.dtype if param.is_floating_point() else param.dtype
        param.data = param.data.to(get_accelerator().current_device_name(), dtype)
        if is_zero_param(param):  # made under zero.Init
            param.ds_tensor.data = param.ds_tensor.data.to(dtype)
        else:
            param.data = param.data.contiguous()
            self._convert([param])
        param._z3_optimizer = zero
        room = offload.model_persistence_threshold - sum(other.ds_numel for other in zero.persistent_parameters)
        param.ds_persist = param.ds_numel <= min(offload.param_numel_persistence_threshold, room)
        if param.ds_persist:
            zero.persistent_parameters.append(param)

    def _forget(self, removed: set[Any]) -> None:
        persistent = self._zero.persistent_parameters
        persistent[:] = [param for param in persistent if param not in removed]
        for param in removed:
            param._z3_optimizer = None
            for module in self.modules:
                vars(module).get("_external_params", {}).pop(id(param), None)


def _outside_leaves(module: nn.Module) -> list[nn.Module]:
    """The modules that ZeRO hooks: a leaf is fetched whole."""
    children = () if z3_leaf_module(module) else module.children()
    return [module, *(inner for child in children for inner in _outside_leaves(child))]
