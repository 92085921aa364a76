"""Changing the shape of parameters in place, so that their ties, flags, hooks and param groups hold."""

from __future__ import annotations

from collections.abc import Container, Mapping

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn
from torch.autograd.graph import increment_version

from .. import compat
from ..compat import full_shape
from ..config.block import BLOCK_PATH
from ..errors import SwitchError, UnsupportedError, warn
from ..model.provenance import mark_resized
from ..model.requires_grad import set_flag
from ..model.restrictions import RecordedSelection
from ..schedules.added_rows import recording_added_rows
from ..selection import Selected
from ..state.trainable_state import TrainableState
from ..switching.replacement import NewState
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
            f"{BLOCK_PATH} block to the config"
        )
    if access.job is None:
        return
    state = access.job.state
    access.job.condition.require_sound()
    access.job.sequence.prepare(state.active)
    for param, shape in shapes.items():
        if any(state.store.pieces_of(shard := state.shard_of(param))):
            if shape[1:] != full_shape(param)[1:]:
                raise _state_in_the_way(shard.name, "its rows would change their size")
            if not all(cohort.is_divisible for cohort, _ in state.store.pieces_of(shard)):
                raise _state_in_the_way(shard.name, f"{type(state.optimizer).__name__} keeps no state for single rows")
    if not _active_after(state, shapes):
        raise SwitchError("the resize would remove every trainable row; select something else to train first")


def resize(access: ModelAccess, resized: Mapping[nn.Parameter, torch.Tensor]) -> None:
    """Give each parameter the shape of its tensor. Call it on every rank, once ``check_resize`` has passed on all.

    Elements inside the old shape keep their values and optimizer state. New ones come from the first rank's tensor.
    """
    if not resized:
        return
    job = access.job
    model = job.engine.module if job else access.module
    names = {param: name for name, param in model.named_parameters() if param in resized}

    def change_model() -> None:
        with compat.outside_init(), recording_added_rows(model):
            for param in names:
                whole, old = access.from_first_rank(resized[param]), gather(param)
                common = tuple(slice(min(sizes)) for sizes in zip(old.shape, whole.shape, strict=True))
                whole[common] = old[common].to(whole.device)
                del old
                _replace_values(param, whole)
        mark_resized(model, names.values())
        _restrict_again(model, names)

    access.release()
    if job is None:
        change_model()
        get_accelerator().synchronize()
        return
    shapes = {param: tensor.shape for param, tensor in resized.items()}
    tensors = [job.index.catalog.of_param[param] for param in names]
    cohorts = [cohort for tensor in tensors for cohort in resized_cohorts(job.state, tensor, shapes[tensor.param])]
    trainable = _active_after(job.state, shapes)
    job.switcher.replace_state(
        NewState(discarded=tensors, change_model=change_model, cohorts=cohorts, trainable=trainable)
    )
    job.index.mark_non_base({tensor: tensor.whole for tensor in tensors})


def _state_in_the_way(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} cannot keep its optimizer state through a resize, because {reason}; freeze it with "
        "on_freeze='drop' first"
    )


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


def _active_after(state: TrainableState, shapes: Shapes) -> Selected:
    resized = ((tensor, part.resized(shapes.get(tensor.param, tensor.shape))) for tensor, part in state.active.items())
    return {tensor: part for tensor, part in resized if part}


def _restrict_again(model: nn.Module, resized: Container[nn.Parameter]) -> None:
    """Restricts resized tensors to what remains of their selected parts. With nothing left, a tensor is frozen."""
    recorded = RecordedSelection(model)
    for tensor, part in recorded.restrictions.items():
        if tensor.param in resized:
            trains, left = tensor.param.requires_grad, part.within(tensor.shape)
            recorded.write({tensor: left} if left else {}, only=[tensor])
            set_flag(tensor.param, trains and bool(left))
            if not left:
                warn(
                    f"the resize removed all selected {part.noun} of {tensor.name} ({part}). It is frozen now, and "
                    "turning on its requires_grad would train all of it; select a part again with set_trainable"
                )
