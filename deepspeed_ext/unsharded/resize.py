"""Changing the shape of parameters in place, so that their ties, flags, hooks and param groups hold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.utils import is_zero_param
from torch import nn
from torch.autograd.graph import increment_version

from ..checkpoint.provenance import mark_created
from ..errors import SwitchError, UnsupportedError, warn
from ..refusals import is_elementwise
from ..selection import Catalog, Rows, RowsByName, full_shape
from ..state.shard import set_flag
from ..switching.row_restrictions import Marks
from ..switching.switcher import Switcher
from .model_access import ShardedModule, gather
from .resized_state import LiftedState
from .zero_init import outside_init

Shapes = Mapping[nn.Parameter, torch.Size]


def check_resize(sharded: ShardedModule, shapes: Shapes) -> None:
    """Raise unless ``resize`` can give the parameters these shapes. It does not communicate."""
    if not shapes:
        return
    sharded.check_writable("resize a parameter")
    if sharded.has_stock_optimizer:
        raise UnsupportedError(
            "stock DeepSpeed's optimizer cannot follow a resize; resize before deepspeed.initialize, or add the "
            "zero_optimization.deepspeed_ext block to the config"
        )
    switcher = sharded.switcher
    if switcher is None:
        return
    store, names = switcher.state.store, _names(switcher.planner.model, shapes)
    for param, name in names.items():
        if any(store.pieces_of(switcher.state.shards[name])):
            if shapes[param][1:] != full_shape(param)[1:]:
                raise _state_in_the_way(name, "its rows would change their size")
            if not is_elementwise(store.optimizer):
                raise _state_in_the_way(name, f"{type(store.optimizer).__name__} keeps no state for single rows")
    if not _active_after(switcher, {name: shapes[param] for param, name in names.items()}):
        raise SwitchError("the resize would remove every trainable row; select something else to train first")


def resize(sharded: ShardedModule, resized: Mapping[nn.Parameter, torch.Tensor]) -> None:
    """Give each parameter the shape of its tensor. Call it on every rank, once ``check_resize`` has passed on all.

    What lies inside the old shape keeps its values and optimizer state; the rest comes from the first rank's tensor.
    """
    if not resized:
        return
    switcher = sharded.switcher
    model = switcher.planner.model if switcher else sharded.module
    names = _names(model, resized)
    restrictions = _marks(model).restrictions
    sharded.release()
    if switcher:
        active = _active_after(switcher, {name: resized[param].shape for param, name in names.items()})
        lifted = [LiftedState(switcher.state, name, resized[param].shape) for param, name in names.items()]
        switcher.state.remove(names.values())
    with outside_init():
        for param in names:
            whole, old = sharded.first_ranks(resized[param]), gather(param)
            common = tuple(slice(min(sizes)) for sizes in zip(old.shape, whole.shape, strict=True))
            whole[common] = old[common].to(whole.device)
            del old
            _replace_values(param, whole)
    mark_created(model, names.values())
    _restrict(model, {name: restrictions[name] for name in names.values() if name in restrictions})
    if switcher:
        switcher.rebind()
        switcher.reach(names.values())
        for state in lifted:
            state.put_back()
        _activate(switcher, active, names.values())
    get_accelerator().synchronize()


def _names(model: nn.Module, params: Mapping[nn.Parameter, object]) -> dict[nn.Parameter, str]:
    return {param: name for name, param in model.named_parameters() if param in params}


def _marks(model: nn.Module) -> Marks:
    return Marks(model, Catalog.of(model), dict(model.named_parameters()))


def _state_in_the_way(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} cannot keep its optimizer state through a resize, because {reason}; freeze it with "
        "on_freeze='drop' first"
    )


def _active_after(switcher: Switcher, shapes: Mapping[str, torch.Size]) -> RowsByName:
    """A tensor that trains whole stays so. Of any other, the same rows train, as far as they remain."""
    active = dict(switcher.state.active)
    for name in shapes.keys() & active.keys():
        every = Rows.span(0, shapes[name][0])
        active[name] = (
            every if active[name] == switcher.planner.catalog.tensors[name].all_rows else active[name] & every
        )
    return {name: rows for name, rows in active.items() if rows}


def _replace_values(param: Any, whole: torch.Tensor) -> None:
    param.grad = None
    increment_version(param)  # a backward that needs the old values must fail
    device = param.device
    # Only a change of dtype makes autograd forget the old shape, which it keeps for as long as any old loss lives.
    param.data = param.new_empty(0, dtype=torch.float32 if param.dtype == torch.float64 else torch.float64)
    if not is_zero_param(param):
        param.data = whole.to(device)
        return
    param.data = whole
    param.ds_shape, param.ds_numel = whole.shape, whole.numel()
    param.ds_tensor = param.ds_secondary_tensor = None
    param.ds_status = ZeroParamStatus.AVAILABLE
    param.partition()


def _restrict(model: nn.Module, restrictions: RowsByName) -> None:
    """Restrict resized tensors to what remains of the same rows. With none left, a tensor is frozen."""
    for name, rows in restrictions.items():
        param = model.get_parameter(name)
        trains, left = param.requires_grad, rows & Rows.span(0, full_shape(param)[0])
        _marks(model).write({name: left} if left else {}, only={name})
        set_flag(param, trains and bool(left))
        if not left:
            warn(
                f"the resize removed every selected row of {name} ({rows}). It is frozen now, and turning on its "
                "requires_grad would train all of it; select its rows again with set_trainable"
            )


def _activate(switcher: Switcher, active: RowsByName, resized: Iterable[str]) -> None:
    state = switcher.state
    fresh = {}
    for name in filter(active.__contains__, resized):
        rows = active[name]
        for _, piece in state.store.pieces_of(state.shards[name]):
            rows -= piece.rows
        if rows:
            fresh[name] = rows
    state.store.join(state.by_shard(fresh), switcher.planner.groups)
    state.activate(active)
