"""Carrying one tensor's optimizer state through a change in its number of rows, which moves every shard's edges."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from deepspeed.accelerator import get_accelerator

from ..distributed.collectives import gather_objects, resize_shards
from ..selection import Rows
from ..state.cohort import Cohort
from ..state.runs import pack, unpack
from ..state.trainable_state import NewCohort, TrainableState


class _Layout(NamedTuple):
    """What the inner optimizer keeps for a cohort. A rank on which the cohort is empty has to be told."""

    moments: dict[str, torch.dtype]
    scalars: dict[str, Any]
    on_accelerator: frozenset[str]
    """The scalars that live there, as a fused optimizer's step count does."""


def resized_cohorts(state: TrainableState, name: str, shape: torch.Size) -> list[NewCohort]:
    """Copies of the state of the rows that remain, for the shard of the new shape. Call it on every rank."""
    shard, store, remaining = state.shards[name], state.store, Rows.span(0, shape[0])
    pieces = [(cohort, piece) for cohort, piece in store.pieces_of(shard) if piece.rows & remaining]
    if not pieces:
        return []
    group = shard.partition.group
    everyones = gather_objects(group, [_layout(cohort) for cohort, _ in pieces])
    cohorts = []
    fields: dict[str | None, torch.Tensor] = {}  # the master is under None
    dtypes: dict[str | None, torch.dtype] = {None: store.master_dtype}
    for (cohort, piece), layouts in zip(pieces, zip(*everyones, strict=True), strict=True):
        layout = next((known for known in layouts if known.moments or known.scalars), layouts[0])
        rows, fill = {name: piece.rows & remaining}, partial(_fill, layout, fields)
        cohorts.append(NewCohort(rows, cohort.group, store.cohorts[cohort], cohort.steps, fill, cohort.warming_up))
        dtypes.update(layout.moments.items())
    for key, dtype in dtypes.items():
        values = torch.zeros(shard.size, dtype=dtype, device=get_accelerator().current_device_name())
        for cohort, piece in pieces:
            flat = cohort.master if key is None else cohort.state.get(key)
            if flat is not None and piece.table:
                unpack(piece.of(flat), piece.table, values)
        # The host has the room, and the store is about to copy what shared a cohort with this tensor.
        fields[key] = resize_shards(values, shard.info.numel, shape.numel(), group).cpu()
    return cohorts


def _layout(cohort: Cohort) -> _Layout:
    moments = cohort.moments()
    scalars = {key: value for key, value in cohort.state.items() if key not in moments}
    away = frozenset(key for key, value in scalars.items() if torch.is_tensor(value) and value.device.type != "cpu")
    return _Layout(
        {key: moment.dtype for key, moment in moments.items()},
        {key: value.to("cpu", copy=True) if torch.is_tensor(value) else value for key, value in scalars.items()},
        away,
    )


def _fill(layout: _Layout, fields: Mapping[str | None, torch.Tensor], cohort: Cohort) -> None:
    if not cohort.master.numel():
        return
    (table,) = (piece.table for piece in cohort.pieces.values())
    pack(fields[None], table, cohort.master)
    for key, dtype in layout.moments.items():
        cohort.state[key] = torch.empty_like(cohort.master, dtype=dtype)
        pack(fields[key], table, cohort.state[key])
    for key, value in layout.scalars.items():
        cohort.state[key] = value.to(get_accelerator().current_device_name()) if key in layout.on_accelerator else value
