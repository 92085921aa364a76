"""Forecasts the files and bytes of a run's checkpoints, by making a save's choices on sizes alone."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ..checkpoint.storage.compaction import MOST_FILES, Use, files_to_keep
from ..forecast.memory import Forecast
from ..selection import (
    Selected,
    subtract,
    unite,
    whole,
)

_MOST_SAVES = 1000

_Arrays = dict[Hashable, int]
"""The bytes of each array on all ranks together, by a key that changes when its content does."""


@dataclass(frozen=True)
class CheckpointCost:
    """Over all ranks, for one save at the end of each phase."""

    saves: int
    most_files: int
    most_files_of_a_rank: int
    content_bytes: int
    """What a save writes first, and always where there are no hard links."""
    most_bytes_of_a_tag: int
    changed_bytes: int
    new_bytes: int
    """The last two are averages over the repeat saves."""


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

    def arrays(kind: str, selected: Selected) -> _Arrays:
        found: _Arrays = {}
        for tensor, part in selected.items():
            size = forecast.element_size[tensor] if kind == "weight" else forecast.saved_state_size(tensor)
            version = last_trained.get((tensor, part), 0)
            found[kind, tensor, part, version] = part.numel * size
        return {key: size for key, size in found.items() if size}

    for number, selected in enumerate(phases * 2 if len(phases) == 1 else phases, start=1):
        last_trained |= dict.fromkeys(selected.items(), number)
        frozen = subtract(everything, selected)
        if forecast.block.on_switch != "drop":
            trained = unite(trained, selected)
        rest = arrays("weight", frozen) | arrays("state", subtract(trained, selected))
        yield arrays("weight", selected), arrays("state", selected), rest


def _size(files: list[_Arrays]) -> int:
    return sum(sum(file.values()) for file in files)
