"""Verifies a whole checkpoint, and summarizes its content."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ...errors import CheckpointError
from ..format.dtypes import dtype_name
from ..format.schema import GRADIENT, MASTER, WEIGHT, array_key, moment_field
from .files import io_errors
from .reader import Reader


def stored_bytes(reader: Reader) -> int:
    """Counts the bytes of all arrays, skipping the ranks whose index cannot be read."""
    total = 0
    for rank in range(reader.manifest.world_size):
        with suppress(CheckpointError):
            sizes = {(e.file, e.offset): e.count * e.dtype.itemsize for e in reader.index(rank).arrays.values()}
            total += sum(sizes.values())
    return total


def find_damage(reader: Reader) -> list[str]:
    """Reads every array, and returns a message for each damaged file and for anything missing that a load needs."""
    problems: dict[str, None] = {}
    manifest = reader.manifest
    for rank in range(manifest.world_size):
        with _collecting_errors(problems):
            by_file: dict[str, dict[object, tuple[str, int]]] = defaultdict(dict)
            for key, entry in reader.index(rank).arrays.items():
                # Two keys may share their bytes.
                by_file[entry.file].setdefault((entry.offset, entry.count, *entry.checksums), (key, entry.count))
            for arrays in by_file.values():
                with _collecting_errors(problems):
                    for key, count in arrays.values():
                        for _ in reader.blocks(rank, key, 0, count):
                            pass
    if problems:
        return list(problems)

    with _collecting_errors(problems):
        for parameter in manifest.parameters:
            for stored in parameter.parts:
                reader.check_present(WEIGHT, parameter.name, stored.rows)
        for number, cohort in enumerate(manifest.cohorts):
            for name, part in cohort.rows.items():
                for stretch in reader.stretches(name, part):
                    moments = reader.cohort_state(stretch.rank, number).moments if cohort.owner is None else {}
                    for field in (MASTER, *map(moment_field, moments)):
                        reader.entry(stretch.rank, array_key(field, name, part), stretch.total)
            if cohort.owner is not None:
                reader.cohort_state(cohort.owner, number)
        for name in manifest.window.reduced if manifest.window else ():
            reader.check_present(GRADIENT, name, manifest.trainable[name])
        for rank in range(manifest.world_size):
            for name in ("module", "engine", "client", *(["gradients"] if manifest.window else [])):
                reader.value(rank, name)
    return list(problems)


def summarize(reader: Reader) -> dict[str, Any]:
    """Describes the checkpoint as plain data, from the manifest and the sizes of the files that are present."""
    manifest = reader.manifest
    with io_errors("read", reader.path):
        sizes = [path.lstat() for path in (reader.path / manifest.data).glob("*/*")]
    return {
        "path": str(reader.path),
        "format_version": manifest.version,
        "world_size": manifest.world_size,
        **manifest.counters.model_dump(include={"global_steps", "global_samples", "skipped_steps"}),
        "optimizer": manifest.optimizer,
        "bytes": sum(status.st_size for status in sizes),
        "shared_bytes": sum(status.st_size for status in sizes if status.st_nlink > 1),
        "elements": sum(parameter.numel for parameter in manifest.parameters),
        "trainable_elements": sum(part.numel for part in manifest.trainable.values()),
        "omitted_elements": sum(parameter.left_out.numel for parameter in manifest.parameters if parameter.omitted),
        "parameters": [
            {
                "names": parameter.names,
                "shape": parameter.shape,
                "dtype": dtype_name(parameter.dtype),
                "omitted": parameter.omitted,
                "base": parameter.base,
            }
            for parameter in manifest.parameters
        ],
        "history": None if manifest.history is None else manifest.history.model_dump(),
        "experts": [layer.model_dump() for layer in manifest.routing.layers],
        "state": [
            {
                "name": name,
                "rows": None if part.is_whole else str(part),
                "status": cohort.status,
                "group": cohort.group,
                "steps": cohort.steps,
            }
            for cohort in manifest.cohorts
            for name, part in cohort.rows.items()
        ],
    }


@contextmanager
def _collecting_errors(problems: dict[str, None]) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        problems[str(error)] = None
