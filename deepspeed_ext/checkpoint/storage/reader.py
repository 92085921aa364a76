"""Reads any slice of a checkpoint's arrays, whatever world size wrote them. All data is verified before use."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...distributed.shard_math import shard_size
from ...errors import CheckpointError
from ...selection import Part
from ..format import schema, values
from ..format.dtypes import as_bytes, dtype_name
from ..format.schema import GRADIENT, MASTER, WEIGHT, ArrayEntry, Index, Manifest, array_key, damaged
from . import files
from .directory import MANIFEST, StrPath, find_tag, index_name, rank_name, read_manifest

if TYPE_CHECKING:
    from ...state.shard import Shard

Advance = Callable[[int], object]
"""A progress callback, which receives the number of bytes read since its last call."""


class Stretch(NamedTuple):
    """Elements ``start`` to ``stop`` of the ``total`` that one saving rank stored of an array."""

    rank: int
    start: int
    stop: int
    total: int


class SavedState(NamedTuple):
    """One saving rank's optimizer state for a cohort."""

    moments: dict[str, torch.dtype]
    other: dict[str, Any]


class Source(ABC):
    """The interface of a checkpoint that can be loaded. It owns the path and the manifest."""

    lacks_frozen = False
    """Whether it has no record at all of the weights that did not train."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.parameters = {parameter.name: parameter for parameter in manifest.parameters}

    def stretches(self, name: str, part: Part, shard: Shard | None = None) -> list[Stretch]:
        """Locates the stored elements of a parameter's ``part``: all of them, or those that lie in ``shard``."""
        numel = self.parameters[name].numel
        start, stop = (0, numel) if shard is None else (shard.start, shard.stop)
        if start >= stop:
            return []
        size = shard_size(numel, self.manifest.world_size)
        ranks = range(start // size, -(-stop // size))
        low, high, *edges = part.count_before([start, stop, *range(ranks.start * size, (ranks.stop + 1) * size, size)])
        found = [
            Stretch(rank, max(low, first) - first, min(high, last) - first, last - first)
            for rank, first, last in zip(ranks, edges, edges[1:], strict=False)
        ]
        return [stretch for stretch in found if stretch.start < stretch.stop]

    def read(self, field: str, name: str, part: Part, shard: Shard | None = None) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields the elements that ``stretches`` locates in chunks, each with its offset among those elements.

        A chunk is valid only until the next one is read.
        """
        key, offset = array_key(field, name, part), 0
        for stretch in self.stretches(name, part, shard):
            for chunk in self._chunks(key, stretch):
                yield offset, chunk
                offset += len(chunk)

    def verify(self, field: str, name: str, part: Part, shard: Shard) -> None:
        """Raises unless ``read`` can yield all these elements."""
        for _ in self.read(field, name, part, shard):
            pass

    @abstractmethod
    def value(self, rank: int, name: str) -> dict[Any, Any]:
        """Returns a rank's ``module``, ``engine``, ``client`` or ``gradients`` state."""

    @abstractmethod
    def cohort_state(self, rank: int, cohort: int) -> SavedState: ...

    @cached_property
    def lacks_other_ranks(self) -> bool:
        """Whether some rank's data is out of reach, as with node-local storage."""
        return not all(map(self.has_rank, range(self.manifest.world_size)))

    @abstractmethod
    def has_rank(self, rank: int) -> bool: ...

    def has_state(self, rank: int, cohort: int) -> bool:
        """Whether the rank has saved any state of this cohort."""
        return True

    @abstractmethod
    def entry_point(self, rank: int) -> Path:
        """Returns the file that ``load_checkpoint`` reports."""

    @abstractmethod
    def _chunks(self, key: str, stretch: Stretch) -> Iterator[torch.Tensor]: ...


class Reader(Source):
    """Reads a checkpoint in our format. It owns a read buffer and the indexes, and opens files only on demand."""

    def __init__(self, path: Path, manifest: bytes) -> None:
        super().__init__(path, schema.parse_manifest(manifest, path / MANIFEST))
        self._advance: Advance = lambda _: None
        self._indexes: dict[int, Index] = {}
        self._checked_headers: set[tuple[int, str]] = set()
        self._buffer = torch.empty(self.manifest.block_size, dtype=torch.uint8, device="cpu")

    @classmethod
    def open(cls, directory: StrPath, tag: str | None = None) -> Reader:
        """Opens a checkpoint. ``directory`` is a save directory, or the folder of one tag."""
        found = find_tag(directory, tag)
        if found is None:
            raise CheckpointError(f"{directory} has neither a file 'latest' nor a {MANIFEST}; name a tag")
        path = Path(directory) / found
        manifest = read_manifest(path)
        if manifest is None:
            raise CheckpointError(
                f"{path} was written by plain DeepSpeed; convert it with zero_to_fp32.py, or load it into an engine"
            )
        return cls(path, manifest)

    def report_progress_to(self, advance: Advance) -> None:
        self._advance = advance

    def folder(self, rank: int) -> Path:
        return self.path.joinpath(self.manifest.data, rank_name(rank))

    def index_path(self, rank: int) -> Path:
        return self.folder(rank) / index_name(self.manifest.save)

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            path = self.index_path(rank)
            if not files.exists(path) and self.manifest.hosts:
                raise CheckpointError(
                    f"{path} is not on this node, {socket.gethostname()}. The checkpoint was saved to node-local "
                    f"storage by {self.manifest.world_size} ranks, with rank {rank} on {self.manifest.hosts[rank]}. "
                    "Resume with the same ranks on the same nodes, or copy the nodes' folders into one that all can see"
                )
            with files.io_errors("read", path):
                files.refuse_link(path.parent.parent)
                files.refuse_link(path.parent)
            index = schema.parse_index(files.read_small(path), path, self.manifest, rank)
            with schema.decoding(path):
                self._check_dtypes(index)
            self._indexes[rank] = index
        return self._indexes[rank]

    def value(self, rank: int, name: str) -> dict[Any, Any]:
        value = self._decode(rank, self.index(rank).values.get(name), f"its {name} state")
        with schema.decoding(self.index_path(rank)):
            for key in value if name == "module" else ():
                if not isinstance(key, str):
                    raise ValueError("the name of a buffer is not a string")
                if schema.printable(key) in self._names:
                    raise ValueError(f"{key} is both a parameter and a buffer")
        return value

    def cohort_state(self, rank: int, cohort: int) -> SavedState:
        state = self.index(rank).cohorts[cohort]
        if state is None:
            raise damaged(self.index_path(rank), f"it lacks the state of cohort {cohort}")
        return SavedState(state.moments, self._decode(rank, state.other, f"the state of cohort {cohort}"))

    def has_rank(self, rank: int) -> bool:
        return not self.manifest.hosts or files.exists(self.index_path(rank))

    def has_state(self, rank: int, cohort: int) -> bool:
        return self.index(rank).cohorts[cohort] is not None

    def entry_point(self, rank: int) -> Path:
        return self.path / MANIFEST

    def entry(self, rank: int, key: str, count: int | None = None) -> ArrayEntry:
        entry = self.index(rank).arrays.get(key)
        if entry is None or count not in (None, entry.count):
            raise damaged(self.index_path(rank), f"it lacks the array {key}, or has it in another size")
        return entry

    def check_present(self, field: str, name: str, part: Part) -> None:
        """Checks that an array is on disk in its stated size. Call it before allocating memory of that size."""
        for stretch in self.stretches(name, part):
            self._stored(stretch.rank, array_key(field, name, part), stretch.total)

    def blocks(self, rank: int, key: str, start: int, stop: int) -> Iterator[torch.Tensor]:
        """Yields elements of one rank's array. The blocks that hold them are read whole, to verify their checksums."""
        entry = self._stored(rank, key)
        path, itemsize = self.folder(rank) / entry.file, entry.dtype.itemsize
        step = self.manifest.block_size // itemsize
        with files.open_regular(path) as (file, _):
            for first in range(start - start % step, stop, step):
                block = self._buffer[: min(step, entry.count - first) * itemsize]
                data = as_bytes(block)
                files.read_into(file, entry.offset + first * itemsize, data)
                if schema.checksum(data) != entry.checksums[first // step]:
                    raise damaged(path, f"the checksum of {key} does not match")
                self._advance(len(data))
                yield block.view(entry.dtype)[max(start - first, 0) : stop - first]

    def _chunks(self, key: str, stretch: Stretch) -> Iterator[torch.Tensor]:
        self.entry(stretch.rank, key, stretch.total)
        return self.blocks(stretch.rank, key, stretch.start, stretch.stop)

    @cached_property
    def _names(self) -> set[str]:
        return {name for parameter in self.manifest.parameters for name in parameter.names}

    def _check_dtypes(self, index: Index) -> None:
        """Checks the dtypes, since bytes in the wrong dtype would pass their checksums and give wrong numbers."""
        stated = [(WEIGHT, p.name, part.rows, part.dtype) for p in self.manifest.parameters for part in p.parts]
        for cohort, state in zip(self.manifest.cohorts, index.cohorts, strict=True):
            moments = {schema.moment_field(key): dtype for key, dtype in state.moments.items()} if state else {}
            for field, dtype in {MASTER: cohort.dtype, **moments}.items():
                stated += [(field, name, part, dtype) for name, part in cohort.rows.items()]
        for name, dtype in self.manifest.window.reduced.items() if self.manifest.window else ():
            stated.append((GRADIENT, name, self.manifest.trainable[name], dtype))
        for field, name, part, dtype in stated:
            key = array_key(field, name, part)
            if (entry := index.arrays.get(key)) and entry.dtype != dtype:
                raise ValueError(f"{key} is {dtype_name(entry.dtype)} and should be {dtype_name(dtype)}")

    def _stored(self, rank: int, key: str, count: int | None = None) -> ArrayEntry:
        """Returns an array's entry, after checking the size and the header of its file."""
        entry = self.entry(rank, key, count)
        if (rank, entry.file) not in self._checked_headers:
            path, stated = self.folder(rank) / entry.file, self.index(rank).files[entry.file]
            with files.open_regular(path) as (file, size):
                if size != stated.size:
                    raise damaged(path, f"it has {size:,} bytes and should have {stated.size:,}")
                header = memoryview(bytearray(stated.header_size))
                files.read_into(file, 0, header)
            if schema.checksum(header) != stated.header_checksum:
                raise damaged(path, "the checksum of its header does not match")
            self._checked_headers.add((rank, entry.file))
        return entry

    def _decode(self, rank: int, encoded: Any, what: str) -> dict[Any, Any]:
        def read_array(key: str) -> torch.Tensor:
            entry = self._stored(rank, key)
            flat, offset = torch.empty(entry.count, dtype=entry.dtype, device="cpu"), 0
            for block in self.blocks(rank, key, 0, entry.count):
                flat[offset : offset + len(block)] = block
                offset += len(block)
            return flat

        with schema.decoding(self.index_path(rank)):
            value = values.decode(encoded, read_array)
            if not isinstance(value, dict):
                raise ValueError(f"{what} is not a dict")
            return value
