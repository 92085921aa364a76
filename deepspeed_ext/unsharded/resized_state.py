"""Carrying one tensor's optimizer state through a change in its number of rows, which moves every shard's edges."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from ..distributed.agreement import gather_objects
from ..selection import Rows
from ..state.cohort import Cohort
from ..state.cohort_store import Status
from ..state.shard import Shard, pack, unpack
from ..state.trainable_state import TrainableState


class _Layout(NamedTuple):
    """What the inner optimizer keeps for a cohort. A rank on which the cohort is empty has to be told."""

    moments: dict[str, torch.dtype]
    scalars: dict[str, Any]
    on_accelerator: frozenset[str]
    """The scalars that live there, as a fused optimizer's step count does."""


class _Part(NamedTuple):
    rows: Rows
    group: int
    status: Status
    steps: int
    layout: _Layout


class LiftedState:
    """A copy of the state of the rows that remain, laid out like the new shard. Make it on every rank."""

    def __init__(self, state: TrainableState, name: str, shape: torch.Size) -> None:
        self._state = state
        self._name = name
        self._parts: list[_Part] = []
        self._fields: dict[str | None, torch.Tensor] = {}  # the master is under None
        shard, store, remaining = state.shards[name], state.store, Rows.span(0, shape[0])
        pieces = [(cohort, piece) for cohort, piece in store.pieces_of(shard) if piece.rows & remaining]
        if not pieces:
            return
        everyones = gather_objects(shard.param.ds_process_group, [_layout(cohort) for cohort, _ in pieces])
        dtypes: dict[str | None, torch.dtype] = {None: store.master_dtype}
        for (cohort, piece), layouts in zip(pieces, zip(*everyones, strict=True), strict=True):
            layout = next((known for known in layouts if known.moments or known.scalars), layouts[0])
            self._parts.append(_Part(piece.rows & remaining, cohort.group, store.cohorts[cohort], cohort.steps, layout))
            dtypes.update(layout.moments.items())
        for key, dtype in dtypes.items():
            values = shard.weights.new_zeros(shard.size, dtype=dtype, device=get_accelerator().current_device_name())
            for cohort, piece in pieces:
                flat = cohort.master if key is None else cohort.state.get(key)
                if flat is not None and piece.table:
                    unpack(piece.of(flat), piece.table, values)
            # The host has the room, and the store is about to copy what shared a cohort with this tensor.
            self._fields[key] = _reshard(shard, values, shape.numel()).cpu()

    def put_back(self) -> None:
        """Call it once the tensor has its new shard. The next step looks for edited weights, as it would have."""
        shard = self._state.shards[self._name]
        for part in self._parts:
            cohort = self._state.store.add({shard: part.rows}, part.group, part.status)
            cohort.steps = part.steps
            if cohort.master.numel():
                _fill(cohort, shard, part.layout, self._fields)
        self._fields.clear()


def _layout(cohort: Cohort) -> _Layout:
    moments = cohort.moments()
    scalars = {key: value for key, value in cohort.state.items() if key not in moments}
    away = frozenset(key for key, value in scalars.items() if torch.is_tensor(value) and value.device.type != "cpu")
    return _Layout(
        {key: moment.dtype for key, moment in moments.items()},
        {key: value.to("cpu", copy=True) if torch.is_tensor(value) else value for key, value in scalars.items()},
        away,
    )


def _fill(cohort: Cohort, shard: Shard, layout: _Layout, fields: Mapping[str | None, torch.Tensor]) -> None:
    table = cohort.pieces[shard].table
    pack(fields[None], table, cohort.master)
    for key, dtype in layout.moments.items():
        cohort.state[key] = torch.empty_like(cohort.master, dtype=dtype)
        pack(fields[key], table, cohort.state[key])
    for key, value in layout.scalars.items():
        cohort.state[key] = value.to(get_accelerator().current_device_name()) if key in layout.on_accelerator else value


def _reshard(shard: Shard, values: torch.Tensor, numel: int) -> torch.Tensor:
    """This rank's part once the flat tensor has ``numel`` elements. Each element crosses once, and none is gathered."""
    param = shard.param
    rank, ranks = param.ds_zero_partition_rank, range(param.ds_zero_partition_world_size)
    size, kept = -(-numel // len(ranks)), min(numel, param.ds_numel)

    def shared(old_owner: int, new_owner: int) -> int:
        stop = min((old_owner + 1) * shard.size, (new_owner + 1) * size, kept)
        return max(stop - max(old_owner * shard.size, new_owner * size), 0)

    sent, received = [shared(rank, other) for other in ranks], [shared(other, rank) for other in ranks]
    part = values.new_zeros(size)
    dist.all_to_all_single(part[: sum(received)], values[: sum(sent)], received, sent, group=param.ds_process_group)
    return part
