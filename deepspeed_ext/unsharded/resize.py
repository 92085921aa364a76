"""Changing the shape of parameters in place, so that their ties, flags, hooks and param groups hold."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn
from torch.autograd.graph import increment_version

from .. import compat
from ..compat import full_shape
from ..errors import SwitchError, UnsupportedError, warn
from ..model.provenance import mark_created
from ..model.requires_grad import set_flag
from ..model.restrictions import RecordedSelection
from ..schedules.added_rows import recording_added_rows
from ..selection import Rows, RowsByName
from ..state.optimizer_traits import is_elementwise
from ..state.trainable_state import TrainableState
from ..switching.new_state import NewState
from .model_access import ModelAccess, gather
from .resized_state import resized_cohorts

Shapes = Mapping[nn.Parameter, torch.Size]


def check_resize(access: ModelAccess, shapes: Shapes) -> None:
    """Raise unless ``resize`` can give the parameters these shapes. It does not communicate."""
    if not shapes:
        return
    access.check_writable("resize a parameter")
    if access.plain_optimizer:
        raise UnsupportedError(
            "plain DeepSpeed's optimizer cannot follow a resize; resize before deepspeed.initialize, or add the "
            "zero_optimization.deepspeed_ext block to the config"
        )
    if access.job is None:
        return
    state, names = access.job.state, _names(access.job.engine.module, shapes)
    access.job.condition.require_sound()
    access.job.switcher.prepare_for(state.active)
    for param, name in names.items():
        if any(state.store.pieces_of(state.shards[name])):
            if shapes[param][1:] != full_shape(param)[1:]:
                raise _state_in_the_way(name, "its rows would change their size")
            if not is_elementwise(state.optimizer):
                raise _state_in_the_way(name, f"{type(state.optimizer).__name__} keeps no state for single rows")
    if not _active_after(state, {name: shapes[param] for param, name in names.items()}):
        raise SwitchError("the resize would remove every trainable row; select something else to train first")


def resize(access: ModelAccess, resized: Mapping[nn.Parameter, torch.Tensor]) -> None:
    """Give each parameter the shape of its tensor. Call it on every rank, once ``check_resize`` has passed on all.

    What lies inside the old shape keeps its values and optimizer state; the rest comes from the first rank's tensor.
    """
    if not resized:
        return
    job = access.job
    model = job.engine.module if job else access.module
    names = _names(model, resized)

    def change_model() -> None:
        restrictions = RecordedSelection.of(model).restrictions
        with compat.outside_init(), recording_added_rows(model):
            for param in names:
                whole, old = access.from_first_rank(resized[param]), gather(param)
                common = tuple(slice(min(sizes)) for sizes in zip(old.shape, whole.shape, strict=True))
                whole[common] = old[common].to(whole.device)
                del old
                _replace_values(param, whole)
        mark_created(model, names.values())
        _restrict(model, {name: restrictions[name] for name in names.values() if name in restrictions})

    access.release()
    if job is None:
        change_model()
        get_accelerator().synchronize()
        return
    shapes = {name: resized[param].shape for param, name in names.items()}
    cohorts = [cohort for name, shape in shapes.items() for cohort in resized_cohorts(job.state, name, shape)]
    trainable = _active_after(job.state, shapes)
    job.switcher.replace_state(
        NewState(discarded=shapes, change_model=change_model, cohorts=cohorts, trainable=trainable)
    )
    job.switcher.mark_non_base(shapes)


def _names(model: nn.Module, params: Mapping[nn.Parameter, object]) -> dict[nn.Parameter, str]:
    return {param: name for name, param in model.named_parameters() if param in params}


def _state_in_the_way(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} cannot keep its optimizer state through a resize, because {reason}; freeze it with "
        "on_freeze='drop' first"
    )


def _active_after(state: TrainableState, shapes: Mapping[str, torch.Size]) -> RowsByName:
    """A tensor that trains whole stays so. Of any other, the same rows train, as far as they remain."""
    active = dict(state.active)
    for name in shapes.keys() & active.keys():
        every = Rows.span(0, shapes[name][0])
        active[name] = every if active[name] == state.shards[name].info.all_rows else active[name] & every
    return {name: rows for name, rows in active.items() if rows}


def _replace_values(param: nn.Parameter, whole: torch.Tensor) -> None:
    param.grad = None
    increment_version(param)  # a backward that needs the old values must fail
    device = param.device
    # Only a change of dtype makes autograd forget the old shape, which it keeps for as long as any old loss lives.
    param.data = param.new_empty(0, dtype=torch.float32 if param.dtype == torch.float64 else torch.float64)
    if compat.is_sharded(param):
        compat.shard_again(param, whole)
    else:
        param.data = whole.to(device)


def _restrict(model: nn.Module, restrictions: RowsByName) -> None:
    """Restrict resized tensors to what remains of the same rows. With none left, a tensor is frozen."""
    for name, rows in restrictions.items():
        param = model.get_parameter(name)
        trains, left = param.requires_grad, rows & Rows.span(0, full_shape(param)[0])
        RecordedSelection.of(model).write({name: left} if left else {}, only={name})
        set_flag(param, trains and bool(left))
        if not left:
            warn(
                f"the resize removed every selected row of {name} ({rows}). It is frozen now, and turning on its "
                "requires_grad would train all of it; select its rows again with set_trainable"
            )
