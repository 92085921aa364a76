"""Does for modules and parameters that are added after ``initialize`` what DeepSpeed did for the first ones."""

from __future__ import annotations

from weakref import WeakSet

from deepspeed.utils import z3_leaf_module
from torch import nn

from ... import compat
from ...model.changes import ModelChanges


class NewParameters:
    """Remembers which modules ZeRO-3 has prepared, and brings the others up to them."""

    def __init__(self, engine: compat.Engine, zero: compat.Stage3Optimizer) -> None:
        self._engine = engine
        self._zero = zero
        self._prepared = WeakSet(zero.module.modules())
        self._shard = compat.sharding_function(zero.module)

    def register(self, changes: ModelChanges) -> None:
        """Shard what is new, with rank 0's values. Call it on every rank, once they have agreed."""
        model = self._zero.module
        for module in model.modules():
            if module not in self._prepared:
                self._prepare(module)
        compat.mark_leaf_modules(model, compat.config_of(self._engine))
        for module in _outside_leaves(model):
            if z3_leaf_module(module):
                for param in module.parameters():
                    compat.set_leaf_module(param, module)
        compat.unregister_parameters(self._zero, set(changes.removed.values()))
        for param in changes.added.values():
            self._add(param)
        compat.reread_parameters(self._engine, self._zero)

    def _prepare(self, module: nn.Module) -> None:
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(compat.current_device()))
        self._prepared.add(module)
        compat.prepare_new_module(self._zero, module)

    def _add(self, param: nn.Parameter) -> None:
        dtype = self._zero.dtype if param.is_floating_point() else param.dtype
        param.data = param.data.to(compat.current_device(), dtype)
        if compat.is_sharded(param):  # it was made under zero.Init
            shard = compat.local_weights(param)
            shard.data = shard.data.to(dtype)
        else:
            param.data = param.data.contiguous()
            self._shard([param])
        compat.register_parameter(self._zero, param)


def _outside_leaves(module: nn.Module) -> list[nn.Module]:
    children = () if z3_leaf_module(module) else module.children()
    return [module, *(inner for child in children for inner in _outside_leaves(child))]
