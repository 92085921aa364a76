"""What trains, and what it costs on this rank."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from ..compat import local_weights
from ..errors import name_some
from ..model.restrictions import RecordedSelection
from ..selection import Part, Selected
from ..state.cohort_store import Status
from ..state.inner_optimizer import state_by_other_keys
from ..state.nested import arrays_in
from ..state.trainable_state import TrainableState
from .engine_lookup import look_up


@dataclass(frozen=True)
class TensorSummary:
    """One tensor that trains, whole or in part."""

    name: str
    shape: tuple[int, ...]
    rows: tuple[tuple[int, int], ...] | None
    """Half-open intervals along ``dim``, or None for the whole tensor."""
    elements: int
    """Trainable elements, over all ranks."""
    group: int | None = None
    steps: tuple[int, ...] = ()
    """Its optimizer step counts; several if its rows or columns joined at different times."""
    dim: int = 0
    """The dimension along which it is restricted: 0 for rows, and 1 for the columns of a matrix."""


@dataclass(frozen=True, repr=False)
class Summary:
    """What trains, and what it costs. Byte counts are this rank's. Moments are allocated by their first step."""

    trainable: tuple[TensorSummary, ...]
    total_elements: int
    weight_bytes: int
    gradient_bytes: int = 0
    master_bytes: int = 0
    moment_bytes: int = 0
    kept_bytes: int = 0
    """Masters and moments of what is frozen under ``on_freeze="keep"``."""
    parked_bytes: int = 0
    """Masters and moments in host memory, under ``on_freeze="offload"``."""
    switches: int = 0
    switch_seconds: float = 0.0
    """The time that all switches since ``initialize`` took to apply, on this rank."""
    gathered: tuple[str, ...] = ()
    """The tensors that this rank keeps whole under ``keep_gathered``. Each gets its copy when it is next used."""
    gathered_bytes: int = 0
    """The size of those copies, which come on top of the shards."""

    @property
    def trainable_elements(self) -> int:
        return sum(tensor.elements for tensor in self.trainable)

    @property
    def state_bytes(self) -> int:
        """Everything but the weights."""
        return self.gradient_bytes + self.master_bytes + self.moment_bytes + self.kept_bytes + self.parked_bytes

    def __rich__(self) -> Table:
        share = self.trainable_elements / max(self.total_elements, 1)
        parts = {
            "weights": self.weight_bytes,
            f"{len(self.gathered)} tensors kept gathered": self.gathered_bytes,
            "gradients": self.gradient_bytes,
            "masters": self.master_bytes,
            "moments": self.moment_bytes,
            "kept": self.kept_bytes,
            "parked": self.parked_bytes,
        }
        table = Table(
            *("Parameter", "Shape", "Part", "Elements", "Group", "Steps"),
            title=f"{self.trainable_elements:,} of {self.total_elements:,} elements train ({share:.2%})",
            caption="On this rank: " + ", ".join(f"{part} {decimal(size)}" for part, size in parts.items() if size),
            box=box.SIMPLE_HEAD,
        )
        for tensor in self.trainable:
            rows = "all" if tensor.rows is None else str(Part.of_intervals(tensor.shape, tensor.rows, tensor.dim))
            group = "" if tensor.group is None else str(tensor.group)
            cells = (tensor.name, str(list(tensor.shape)), rows, f"{tensor.elements:,}", group)
            table.add_row(*map(Text, cells), name_some(map(str, tensor.steps), limit=4))
        return table

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=160, force_jupyter=False, color_system=None).print(self)
        return text.getvalue()


def summary(target: Any) -> Summary:
    """Describe the whole model behind ``target``. It does not communicate, so one rank may call it alone.

    After ``initialize`` it shows what the optimizer trains, which lags behind flags that are yet to be followed.
    """
    found = look_up(target)
    module, job = found.module, found.job()
    if job is None:
        recorded, weights = RecordedSelection(module), map(local_weights, module.parameters())
        return Summary(_tensors(recorded.read(), None), recorded.catalog.total_elements, _bytes(weights))
    state, catalog, kept = job.state, job.index.catalog, job.backend.kept_weights
    masters: dict[Status, int] = defaultdict(int)
    moments: dict[Status, int] = defaultdict(int)
    for cohort, status in state.store.cohorts.items():
        masters[status] += cohort.master.nbytes
        moments[status] += _bytes(cohort.state.arrays)
    moments[Status.ACTIVE] += _bytes(arrays_in(state_by_other_keys(state.optimizer)))
    gathered = {tensor.name: kept[tensor.param] for tensor in catalog if tensor.param in kept}
    return Summary(
        trainable=_tensors(state.active, state),
        total_elements=catalog.total_elements,
        weight_bytes=_bytes(shard.storage for shard in state.shards.values()),
        gradient_bytes=_bytes([*state.slots.buffers.values(), state.host_gradients and state.host_gradients.buffer]),
        master_bytes=masters[Status.ACTIVE],
        moment_bytes=moments[Status.ACTIVE],
        kept_bytes=masters[Status.KEPT] + moments[Status.KEPT],
        parked_bytes=masters[Status.PARKED] + moments[Status.PARKED],
        switches=job.reporter.switches,
        switch_seconds=job.reporter.switch_seconds,
        gathered=tuple(gathered),
        gathered_bytes=sum(gathered.values()),
    )


def _tensors(selected: Selected, state: TrainableState | None) -> tuple[TensorSummary, ...]:
    groups, steps = {}, defaultdict(set)
    for cohort in state.store.active if state else ():
        for shard in cohort.pieces:
            groups[shard.info] = cohort.group
            steps[shard.info].add(cohort.steps)
    return tuple(
        TensorSummary(
            name=tensor.name,
            shape=tensor.shape,
            rows=None if part.is_whole else tuple(part.intervals()),
            elements=part.numel,
            group=groups.get(tensor),
            steps=tuple(sorted(steps[tensor], reverse=True)),
            dim=part.dim,
        )
        for tensor, part in selected.items()
    )


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
