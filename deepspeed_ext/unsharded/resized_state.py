"""Carrying one tensor's optimizer state through a change in its number of rows, which moves every shard's edges."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from ..compat import current_device
from ..distributed.collectives import gather_objects, resize_shards
from ..selection import TensorInfo
from ..state.cohort import Cohort
from ..state.cohort_store import NewCohort
from ..state.tables import pack, unpack
from ..state.trainable_state import TrainableState


class _StateOutline(NamedTuple):
    """Describes a cohort's optimizer state, for the ranks on which the cohort is empty and so has none."""

    moments: dict[str, torch.dtype]
    scalars: dict[str, Any]
    on_accelerator: frozenset[str]
    """The scalars that are on the accelerator, as a fused optimizer's step count is."""


def resized_cohorts(state: TrainableState, tensor: TensorInfo, shape: torch.Size) -> list[NewCohort]:
    """Returns copies of the state of the remaining elements, sharded for the new shape. Call it on every rank."""
    shard, store = state.shards[tensor], state.store
    pieces = [(cohort, piece) for cohort, piece in store.pieces_of(shard) if piece.part.within(shape)]
    if not pieces:
        return []
    group = shard.partition.group
    everyones = gather_objects(group, [_outline(cohort) for cohort, _ in pieces])
    cohorts = []
    fields: dict[str | None, torch.Tensor] = {}  # the master is under None
    dtypes: dict[str | None, torch.dtype] = {None: store.master_dtype}
    for (cohort, piece), outlines in zip(pieces, zip(*everyones, strict=True), strict=True):
        outline = next((known for known in outlines if known.moments or known.scalars), outlines[0])
        parts, fill = {tensor: piece.part.within(shape)}, partial(_fill, outline, fields)
        status, progress = store.cohorts[cohort], (cohort.warming_up, cohort.rested)
        cohorts.append(NewCohort(parts, cohort.group, status, cohort.steps, fill, *progress))
        dtypes.update(outline.moments.items())
    for key, dtype in dtypes.items():
        values = torch.zeros(shard.size, dtype=dtype, device=current_device())
        for cohort, piece in pieces:
            flat = cohort.master if key is None else cohort.state.moments.get(key)
            if flat is not None and piece.table.numel:
                unpack(piece.of(flat), piece.table, values)
        # Keep the result on the host: the store is about to copy the state that shared a cohort with this tensor.
        fields[key] = resize_shards(values, shard.info.numel, shape.numel(), group).cpu()
    return cohorts


def _outline(cohort: Cohort) -> _StateOutline:
    moments, scalars = cohort.state
    away = frozenset(key for key, value in scalars.items() if torch.is_tensor(value) and value.device.type != "cpu")
    return _StateOutline(
        {key: moment.dtype for key, moment in moments.items()},
        {key: value.to("cpu", copy=True) if torch.is_tensor(value) else value for key, value in scalars.items()},
        away,
    )


def _fill(outline: _StateOutline, fields: Mapping[str | None, torch.Tensor], cohort: Cohort) -> None:
    if not cohort.master.numel():
        return
    (piece,) = cohort.pieces.values()
    pack(fields[None], table := piece.table, cohort.master)
    if piece.part.dim:  # a column has grown with the tensor, and its new elements have no master yet
        cohort.follow_weights(piece)
    for key, dtype in outline.moments.items():
        pack(fields[key], table, moment := torch.empty_like(cohort.master, dtype=dtype))
        cohort.update_state({key: moment})
    device = current_device()
    for key, value in outline.scalars.items():
        cohort.update_state({key: value.to(device) if key in outline.on_accelerator else value})
