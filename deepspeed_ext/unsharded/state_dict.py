"""Reading and writing a sharded module as if it were whole. At most one whole tensor is on a device at a time."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from .. import compat
from ..compat import full_shape
from ..distributed.shard_math import Partition, shard_of
from ..errors import UnsupportedError
from ..model.provenance import mark_created, mark_trained
from .model_access import Fetch, ModelAccess, with_whole_parameters
from .stand_in import StandIn, replaced_parameters


def read_state_dict(access: ModelAccess, rank0_only: bool) -> dict[str, Any]:
    """The module's own ``state_dict`` runs on stand-ins, which are then replaced by the gathered values."""
    state: dict[str, Any] = {}

    def collect(fetch: Fetch) -> None:
        nonlocal state
        stand_ins = {param: StandIn(param, partial(fetch, param)) for param in access.module.parameters()}
        with replaced_parameters(access.module, stand_ins):
            state = access.module.state_dict()
        copies: dict[torch.Tensor, torch.Tensor] = {}
        for name, value in state.items():
            if isinstance(value, StandIn):
                if value.source not in copies:
                    copies[value.source] = value.read()
                state[name] = copies[value.source]
            elif torch.is_tensor(value):
                state[name] = value.to("cpu", copy=True)

    with_whole_parameters(access, "full_state_dict", collect, every_rank=not rank0_only)
    return state


def write_state_dict(access: ModelAccess, state_dict: Mapping[str, Any], strict: bool) -> _IncompatibleKeys:
    """The module's own ``load_state_dict`` first runs on stand-ins, which record what it would copy where."""
    access.follow_model()
    names = {param: name for name, param in access.module.named_parameters()}
    old_buffers = [
        (m, key, b, b.clone()) for m in access.module.modules() for key, b in m._buffers.items() if b is not None
    ]
    values: dict[nn.Parameter, torch.Tensor] = {}

    def record(param: nn.Parameter, value: torch.Tensor) -> None:
        # Copying one element raises any error that copying the tensor would, as for a meta tensor.
        corner = value[(slice(0, 1),) * value.dim()]
        param.new_empty(corner.shape).copy_(corner)
        values[param] = value.expand(full_shape(param))

    def unreadable(param: nn.Parameter) -> torch.Tensor:
        raise UnsupportedError(f"the model reads or computes {names[param]} while it loads a state dict")

    with torch.no_grad():
        try:
            with access.vote("load_full_state_dict") as vote:
                access.check_writable("load a state dict")
                _check_plain_masters(access)
                stand_ins = {
                    param: StandIn(param, partial(unreadable, param), partial(record, param)) for param in names
                }
                with replaced_parameters(access.module, stand_ins):
                    incompatible = access.module.load_state_dict(state_dict, strict)
                vote.must_match = {names[param]: f"load {value.dtype}" for param, value in values.items()}
                for name, buffer in _loaded_buffers(access, state_dict):
                    vote.must_match[name] = f"a buffer of shape {list(buffer.shape)}"
        except Exception:
            for module, key, buffer, old in old_buffers:  # a loader may have resized a buffer, or replaced it
                module._buffers[key] = (buffer if buffer.shape == old.shape else buffer.resize_(old.shape)).copy_(old)
            raise
        access.release()
        for param in filter(values.__contains__, names):
            _write(access, param, access.from_first_rank(values[param]))
        mark_created(access.module, [names[param] for param in values])
        mark_trained(access.module, [names[param] for param in values])
        for _, buffer in _loaded_buffers(access, state_dict):
            buffer.copy_(access.from_first_rank(buffer))
    get_accelerator().synchronize()  # the all-gather stream does not wait for this one
    return incompatible


def _loaded_buffers(access: ModelAccess, state_dict: Mapping[str, Any]) -> list[tuple[str, torch.Tensor]]:
    return [(name, buffer) for name, buffer in access.module.named_buffers() if name in state_dict]


def _check_plain_masters(access: ModelAccess) -> None:
    if (zero := access.plain_optimizer) and compat.masters_are_away(zero):
        raise UnsupportedError(
            "cannot load a state dict while the optimizer's state is on NVMe or offload_states holds"
        )


def _write(access: ModelAccess, param: nn.Parameter, whole: torch.Tensor) -> None:
    job, sharded = access.job, compat.is_sharded(param)
    if not sharded:
        param.copy_(whole)
    if not sharded and job is None:
        return
    rank, world_size, _ = job.state.shard_of(param).partition if job else Partition.of(compat.group_of_parameter(param))
    values = shard_of(whole, rank, world_size)
    if sharded:
        compat.write_shard(param, values)
    if job:
        shard = job.state.shard_of(param)
        if values.dtype == shard.weights.dtype:  # a master that still rounds to its weight keeps its low bits
            for cohort, piece in job.state.store.pieces_of(shard):
                cohort.follow_weights(piece)
        else:
            job.state.set_masters(shard, values)
        job.index.mark_non_base({shard.info: shard.info.whole})
    elif (zero := access.plain_optimizer) and (master := compat.master_of(zero, param)) is not None:
        master.copy_(values)
