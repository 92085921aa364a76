"""Forecasts the files and bytes of a run's checkpoints, by running a save's compaction on sizes alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from ..checkpoint.format.dtypes import FLOAT_NAMES
from ..checkpoint.storage.compaction import MOST_FILES, Use, files_to_keep
from ..selection import Part, Selected, TensorInfo, subtract, whole
from .memory import Forecast, with_state_after

_MOST_SAVES = 1000

_Arrays = dict[Hashable, int]
"""The bytes of each array on all ranks together, by a key that changes with the array's content."""


@dataclass(frozen=True)
class CheckpointCost:
    """The files and bytes of all ranks together, if the run saves at the end of each phase."""

    saves: int
    most_files: int
    most_files_of_a_rank: int
    content_bytes: int
    """The size of a first save, and of every save on a file system without hard links."""
    most_bytes_of_a_tag: int
    changed_bytes: int
    """The average size of the arrays that have changed since the previous save."""
    new_bytes: int
    """The average that a repeat save writes: the changed arrays, and those that compaction rewrites."""


def checkpoint_cost(forecast: Forecast, steps: int) -> CheckpointCost:
    files: list[_Arrays] = []
    counts, contents, sizes, changed, new = [], [], [], [], []
    for trainable, state, rest in _saves(forecast, steps):
        held = {key for file in files for key in file}
        uses = {n: Use(sum(file.values()), sum(rest.get(key, 0) for key in file)) for n, file in enumerate(files)}
        fresh = [file for file in (trainable, state) if file]
        unheld = sum(size for key, size in rest.items() if key not in held)
        needed = {number: use for number, use in uses.items() if use.needed}
        files = [files[number] for number in files_to_keep(needed, unheld, MOST_FILES - len(fresh))]
        kept = {key for file in files for key in file}
        changed.append(unheld + _size(fresh))
        fresh += filter(None, [{key: size for key, size in rest.items() if key not in kept}])
        files += fresh
        new.append(_size(fresh))
        counts.append(len(files) + 1)  # with the index
        contents.append(_size([trainable, state, rest]))
        sizes.append(_size(files))
    return CheckpointCost(
        saves=len(new),
        most_files=max(counts) * forecast.world_size + 1,  # with the manifest
        most_files_of_a_rank=max(counts),
        content_bytes=max(contents),
        most_bytes_of_a_tag=max(sizes),
        changed_bytes=sum(changed[1:]) // len(changed[1:]),
        new_bytes=sum(new[1:]) // len(new[1:]),
    )


def _saves(forecast: Forecast, steps: int) -> Iterator[tuple[_Arrays, _Arrays, _Arrays]]:
    """Yields each save's trainable weights, their optimizer state, and all other arrays."""
    phases = [phase.selected for _, phase in itertools.islice(forecast.timeline(steps), _MOST_SAVES)]
    everything, trained = whole(forecast.catalog), Selected()
    last_trained: dict[Hashable, int] = {}
    masters, narrow = forecast.precision.masters, FLOAT_NAMES.get(forecast.block.checkpoint.frozen_dtype or "")

    def weight_size(tensor: TensorInfo, part: Part) -> int:
        return part.numel * tensor.param.itemsize

    def frozen_size(tensor: TensorInfo, part: Part) -> int:
        """``frozen_dtype`` narrows fp32 weights, except in a tensor that has kept or parked state."""
        narrows = tensor.param.dtype == FLOAT_NAMES["fp32"] and tensor not in kept
        return part.numel * narrow.itemsize if narrow and narrows else weight_size(tensor, part)

    def state_size(tensor: TensorInfo, part: Part) -> int:
        """A master in the dtype of its weight equals the weight, and is not saved again."""
        return forecast.moment_bytes(tensor, part) + part.numel * masters.itemsize * (masters != tensor.param.dtype)

    def arrays(kind: str, selected: Selected, size_of: Callable[[TensorInfo, Part], int]) -> _Arrays:
        sizes = {(tensor, part): size_of(tensor, part) for tensor, part in selected.items()}
        return {(kind, array, size, last_trained.get(array, 0)): size for array, size in sizes.items() if size}

    for number, selected in enumerate(phases * 2 if len(phases) == 1 else phases, start=1):
        last_trained |= dict.fromkeys(selected.items(), number)
        if forecast.block.on_switch != "drop":
            trained = with_state_after(trained, selected)
        frozen, kept = subtract(everything, selected), subtract(trained, selected)
        rest = arrays("weight", frozen, frozen_size) | arrays("state", kept, state_size)
        yield arrays("weight", selected, weight_size), arrays("state", selected, state_size), rest


def _size(files: list[_Arrays]) -> int:
    return sum(sum(file.values()) for file in files)
