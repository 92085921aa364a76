"""The manifest and the rank index, as docs/checkpoint-format.md specifies them.

Every later release must read what this one writes. So a field is never removed or given another meaning, a new field
has a default, and ``VERSION`` rises when an older reader would go wrong by ignoring it.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import xxhash
from pydantic import AfterValidator, BaseModel, Field, PlainSerializer, PlainValidator, ValidationError, model_validator

from ...errors import CheckpointError
from ...messages import clip
from ...selection import Part, union
from .dtypes import dtype_name, parse_dtype

FORMAT = "deepspeed-ext-checkpoint"
VERSION = 3
BLOCK_SIZE = 1 << 20
MAX_JSON_SIZE = 128 << 20
MAX_RANKS = 100_000
MAX_DEPTH = 64

WEIGHT, MASTER, GRADIENT = "weight", "master", "gradient"

_MAX_COUNT = 1 << 48  # far above any real tensor, and far enough below 2**63 for sums of offsets
_MAX_ITEMS = 1_000_000
_MAX_DIMENSIONS = 64
_WIDE_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_UNSEALED = "0" * 32


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def moment_field(key: str) -> str:
    return f"state.{key}"


def state_fields(master: torch.Tensor, moments: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns a cohort's master and moments under the names of their fields."""
    return {MASTER: master, **{moment_field(key): moment for key, moment in moments.items()}}


def array_key(field: str, name: str, part: Part) -> str:
    """Returns an array's key. The arrays of one field do not overlap, so the first index tells them apart."""
    return f"{field}/{f'{part.dim}:' if part.dim else ''}{part.first}/{name}"


def _parse_part(value: object) -> Part:
    if isinstance(value, Part):
        return value
    dim, edges = (value.get("dim"), value.get("edges")) if isinstance(value, dict) else (0, value)
    if type(dim) is not int or not 0 <= dim < _MAX_DIMENSIONS:
        raise ValueError("columns have the number of their dimension")
    if (
        not isinstance(edges, list)
        or not edges
        or len(edges) % 2
        or any(type(edge) is not int for edge in edges)
        or any(low >= high for low, high in itertools.pairwise([-1, *edges, _MAX_COUNT]))
    ):
        raise ValueError("rows and columns are the ascending starts and stops of at least one interval")
    return Part.of_plain({"dim": dim, "edges": edges})


def _shallow(config: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [config]
    for _ in range(MAX_DEPTH):
        groups = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = list(itertools.chain.from_iterable(groups))
    if level:
        raise ValueError("it is nested too deeply")
    return config


def printable(name: str) -> str:
    """Rejects a name with half of a surrogate pair, which JSON can encode but no file or terminal accepts."""
    name.encode()
    return name


Name = Annotated[str, AfterValidator(printable)]
JsonObject = Annotated[dict[str, Any], AfterValidator(_shallow)]
Count = Annotated[int, Field(ge=0, lt=_MAX_COUNT)]
Checksum = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
DType = Annotated[torch.dtype, PlainValidator(parse_dtype), PlainSerializer(dtype_name)]
SomePart = Annotated[Part, PlainValidator(_parse_part), PlainSerializer(Part.to_plain)]
Fingerprint = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
LayerKind = Literal["linear", "transposed", "embedding"]
TOKEN = "[0-9a-f]{16}"
# These names become paths, so their patterns must not let them point to any other file.
DataName = Annotated[str, Field(pattern=rf"^(ranks|data-{TOKEN})$")]
Token = Annotated[str, Field(pattern=rf"^{TOKEN}$")]
FileName = Annotated[str, Field(pattern=rf"^[a-z]+-([0-9a-f]{{32}}|{TOKEN}-[0-9]{{1,9}})\.safetensors$")]
AdapterName = Annotated[str, Field(pattern=r"^[^./\\\x00]+$")]


class StoredPart(BaseModel):
    """A part whose weights are stored as one array. The frozen part is separate, so that it needs no rewriting."""

    rows: SomePart
    dtype: DType


class Parameter(BaseModel):
    """The manifest's record of one parameter: its names, shape and flags, and how its weights are stored."""

    names: list[Name] = Field(min_length=1)
    shape: list[Count] = Field(max_length=_MAX_DIMENSIONS)
    dtype: DType
    parts: list[StoredPart] = []
    fingerprint: Fingerprint | None = None
    """Set only if weights are omitted. It covers the tensor with zeros in place of the stored parts."""
    base: bool = False
    reached: bool = False
    """True if the parameter has been trainable, may be selected by a schedule, or was created or resized."""
    changeable: SomePart | None = None
    """All that ``reached`` applies to, if that is not the whole tensor."""
    base_fingerprint: Fingerprint | None = None
    """The fingerprint of the base model's tensor, with zeros in place of ``changeable``."""
    layer: LayerKind | None = None
    """What kind of module has this weight, if an adapter may take that module's place."""
    requires_grad: bool = False
    restriction: SomePart | None = None
    group: Count | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> Part:
        return Part.whole(self.shape)

    def fit(self, part: Part) -> Part:
        """Gives this parameter's shape to a part from a file, which stores none."""
        if (part := part.with_shape(self.shape)) != part.within(self.shape):
            raise ValueError(f"some {part.noun} lie outside {self.name}")
        return part

    @property
    def omitted(self) -> bool:
        """Whether some or all of the weights must come from the base model."""
        return self.fingerprint is not None

    @property
    def stored(self) -> Part | None:
        return _disjoint_union(self.name, [part.rows for part in self.parts])

    @property
    def left_out(self) -> Part:
        return self.whole - self.stored

    @model_validator(mode="after")
    def _is_consistent(self) -> Parameter:
        if math.prod(max(size, 1) for size in self.shape) >= _MAX_COUNT:
            raise ValueError(f"{self.name} has an impossible shape")
        self.parts = [part.model_copy(update={"rows": self.fit(part.rows)}) for part in self.parts]
        self.restriction = self.restriction and self.fit(self.restriction)
        self.changeable = self.changeable and self.fit(self.changeable)
        if (self.changeable is None) != (self.base_fingerprint is None):
            raise ValueError(f"{self.name} has only half of the record of what is still the base model's")
        if self.stored != (self.changeable if self.omitted else self.whole or None):
            raise ValueError(f"the parts of {self.name} do not make up the tensor")
        for part in self.parts:
            if part.dtype != self.dtype and not {part.dtype, self.dtype} <= _WIDE_FLOATS:
                raise ValueError(f"{self.name} is {dtype_name(self.dtype)}, and is stored as {dtype_name(part.dtype)}")
        if (len(self.parts) > 1 or self.changeable) and self.dtype not in _WIDE_FLOATS:
            raise ValueError(f"{self.name} cannot train, and so has one part")
        return self


@functools.lru_cache(maxsize=1 << 16)
def parameter_record(
    names: tuple[str, ...],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    parts: tuple[tuple[Part, torch.dtype], ...] | None = None,
    **flags: Any,
) -> Parameter:
    """By default the weights are one array in ``dtype``. Do not change the result, which is cached.

    Most records are equal at every save, and validating them would take rank 0 longer than writing its files.
    """
    parts = ((Part.whole(shape), dtype),) if parts is None else parts
    stored = [StoredPart(rows=part, dtype=stored_as) for part, stored_as in parts if part]
    return Parameter(names=list(names), shape=list(shape), dtype=dtype, parts=stored, **flags)


class CohortRecord(BaseModel):
    """The manifest's record of a cohort: the parts that share a param group and an optimizer step count."""

    status: Literal["active", "kept", "parked"]
    group: Count
    steps: Count
    dtype: DType
    """The dtype of the master weights."""
    rows: dict[str, SomePart] = Field(min_length=1)
    warming_up: bool = False
    rested: Count | None = None
    owner: Count | None = None
    """If the optimizer had the cohort's one part whole, a rank whose index has all of its state."""


class Layer(BaseModel):
    """Counts the steps in which any of a layer trained, and the steps of each of its tensors that ever trained."""

    name: Name
    steps: Count
    tensors: dict[Name, Count]


class HistoryRecord(BaseModel):
    """Counts what trained in the last ``steps`` steps. These are all steps, unless a load had no record."""

    steps: Count
    layers: list[Layer] = Field(max_length=_MAX_ITEMS)


class ImportanceRecord(BaseModel):
    """The state of the ``importance`` schedule."""

    averages: dict[str, Annotated[float, Field(ge=0, lt=1e200)]] = {}
    drawn: list[str] = []
    drawn_at: Count | None = None


class LayerRoutingRecord(BaseModel):
    """The tokens and the trained steps of each expert of one layer."""

    name: Name
    counting: list[Count]
    counted: list[Count]
    trained: list[Count]

    @model_validator(mode="after")
    def _is_consistent(self) -> LayerRoutingRecord:
        if not len(self.counting) == len(self.counted) == len(self.trained):
            raise ValueError(f"the lists of {self.name} have different numbers of experts")
        return self


class RoutingRecord(BaseModel):
    """The state of the ``experts`` schedule."""

    layers: list[LayerRoutingRecord] = []
    steps: Count = 0
    choices: Count = 0


class Counters(BaseModel):
    """The engine's step and sample counters."""

    global_steps: Count
    global_samples: Count
    skipped_steps: Count
    micro_steps: Count
    gradient_accumulation_steps: Count


Positive = Annotated[float, Field(gt=0, lt=1e200)]


class Window(BaseModel):
    """The record of an accumulation window that was open. The counters are those of its beginning."""

    micro_steps: Count
    """The calls of ``engine.step()`` since the window began."""
    stepped: bool
    """Whether ``engine.step()`` was called after the last backward."""
    complete: bool
    """Whether the next ``engine.step()`` would have stepped the optimizer."""
    loss_scale: Positive
    reduced: dict[str, DType]
    """The parameters that have a ``gradient`` array."""
    divisor: Positive | None
    """The divisor for the sum of the ranks' unreduced gradients, or None if the backend keeps none."""


class HuggingFace(BaseModel):
    """The facts that ``export`` needs to write a folder for ``from_pretrained``."""

    config: JsonObject
    generation_config: JsonObject | None = None
    tied: list[str] = []
    """Names that ``from_pretrained`` ties by itself."""
    prefix: str = ""
    """The prefix that PEFT added to the parameter names."""
    adapters: dict[AdapterName, JsonObject] = {}
    """PEFT configs, the active one first."""
    name_or_path: str | None = None
    """Where the model was loaded from, and so where its tokenizer may be."""
    transposed: list[str] | None = None
    """The adapted layers that store their weights transposed, as GPT-2's do. Format 1 does not record them."""
    merged: bool = False
    """Whether the weights held an adapter already, as after PEFT's ``merge_adapter``."""
    once_merged: list[str] = []
    """The layers that an adapter has been merged into. Unmerging it leaves rounding errors in their base weights."""
    trained: list[str] = []
    """Parameters of a PEFT model that are known to have trained, also under an earlier engine."""
    library: Literal["transformers", "diffusers"] = "transformers"
    unsaved: list[str] = []
    """Names that ``save_pretrained`` leaves out."""
    conversions: list[JsonObject] | None = None
    """How transformers renames, fuses and splits the tensors of this model's files. None means in its usual way."""


class Manifest(BaseModel):
    """The content of ``manifest.json``: the metadata that all ranks share."""

    format: str = FORMAT
    version: int = VERSION
    checksum: Checksum = _UNSEALED
    data: DataName
    save: Token | None = None
    """The token in the names of this save's files. Format 1 has a folder for each save instead."""
    hosts: list[Name] | None = Field(default=None, max_length=MAX_RANKS)
    """With node-local storage, the name of each rank's host."""
    world_size: int = Field(ge=1, le=MAX_RANKS)
    block_size: int = Field(default=BLOCK_SIZE, ge=8, le=1 << 26, multiple_of=8)
    indexes: list[Checksum] = Field(max_length=MAX_RANKS)
    counters: Counters
    optimizer: Name | None
    parameters: list[Parameter] = Field(max_length=_MAX_ITEMS)
    trainable: dict[str, SomePart]
    configured: dict[str, SomePart] | None = None
    """The config's selection, by the tensors' names at start-up. These parts have no shapes."""
    cohorts: list[CohortRecord] = Field(max_length=_MAX_ITEMS)
    active_adapters: dict[str, list[str]] = {}
    hugging_face: HuggingFace | None = None
    schedule_baseline: dict[str, SomePart] = {}
    history: HistoryRecord | None = None
    importance: ImportanceRecord = ImportanceRecord()
    routing: RoutingRecord = RoutingRecord()
    window: Window | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Manifest:
        names = [name for parameter in self.parameters for name in parameter.names]
        if len(set(names)) != len(names):
            raise ValueError("a name belongs to two parameters")
        if len(self.indexes) != self.world_size or len(self.hosts or self.indexes) != self.world_size:
            raise ValueError("there is not one index, and one host, for each rank")
        known = {parameter.name: parameter for parameter in self.parameters}
        for parts in (self.schedule_baseline, self.trainable, *(cohort.rows for cohort in self.cohorts)):
            parts.update({name: known[name].fit(part) for name, part in parts.items() if name in known})
        if self.window and not self.window.reduced.keys() <= self.trainable.keys():
            raise ValueError("a frozen parameter has a gradient")
        stored = {parameter.name: parameter for parameter in self.parameters if parameter.parts}
        members: dict[str, list[CohortRecord]] = {name: [] for name in self.trainable}
        for cohort in self.cohorts:
            if cohort.owner is not None and (cohort.owner >= self.world_size or len(cohort.rows) > 1):
                raise ValueError("a cohort with an owner has several tensors, or that rank does not exist")
            for name in cohort.rows:
                members.setdefault(name, []).append(cohort)
        for name, cohorts in members.items():
            with_state = _disjoint_union(name, [c.rows[name] for c in cohorts])
            if name not in stored or (with_state and with_state - stored[name].stored):
                raise ValueError(f"{name} has optimizer state for rows without weights")
            if not {stored[name].dtype, *(cohort.dtype for cohort in cohorts)} <= _WIDE_FLOATS:
                raise ValueError(
                    f"{name} has optimizer state, and its weights or masters have a dtype that cannot train"
                )
            active = _disjoint_union(name, [c.rows[name] for c in cohorts if c.status == "active"])
            if active != self.trainable.get(name):
                raise ValueError(f"the active cohorts of {name} are not its trainable rows")
        return self


class File(BaseModel):
    """The size of one safetensors file, and the size and checksum of its header."""

    size: Count
    header_size: int = Field(ge=8, le=MAX_JSON_SIZE)
    header_checksum: Checksum


class ArrayEntry(BaseModel):
    """The location and the checksums of this rank's slice of an array."""

    file: FileName
    offset: Count
    dtype: DType
    count: Count
    checksums: list[Checksum]


class CohortState(BaseModel):
    """One rank's record of a cohort's optimizer state. The moments themselves are stored as arrays."""

    moments: dict[str, DType]
    other: Any
    """The rest of the optimizer's state, as an encoded value."""


class Index(BaseModel):
    """The content of one rank's index: its files, arrays, optimizer state and values."""

    files: dict[FileName, File]
    arrays: dict[str, ArrayEntry]
    cohorts: list[CohortState | None]
    """These follow the manifest's order. An entry is None if the rank has saved no state of that cohort."""
    values: dict[str, Any]

    @model_validator(mode="after")
    def _is_consistent(self) -> Index:
        for key, entry in self.arrays.items():
            file = self.files.get(entry.file)
            if file is None or entry.offset + entry.count * entry.dtype.itemsize > file.size:
                raise ValueError(f"{key} is outside its file")
        return self


def to_json(document: BaseModel) -> bytes:
    text = json.dumps(document.model_dump(), separators=(",", ":")).encode()
    if len(text) > MAX_JSON_SIZE:
        advice = (
            "If client_state holds long lists, make them tensors"
            if isinstance(document, Index)
            else "Too many separate rows or columns train or have kept state"
        )
        raise CheckpointError(
            f"the checkpoint's {type(document).__name__.lower()} would take {len(text):,} bytes, and the limit is "
            f"{MAX_JSON_SIZE:,}. {advice}"
        )
    return text


def seal(manifest: Manifest) -> bytes:
    """Returns the manifest's text. The checksum in it is that of the text with zeros in the checksum's place."""
    text = to_json(manifest.model_copy(update={"checksum": _UNSEALED}))
    return text.replace(_UNSEALED.encode(), checksum(text).encode(), 1)


def parse_manifest(text: bytes, path: Path) -> Manifest:
    with decoding(path):
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError("it is not the manifest of a deepspeed_ext checkpoint")
        # The version is checked first, since a newer format may have changed the rest.
        version = document.get("version")
        if type(version) is not int or version < 1:
            raise ValueError("it has no format version")
        if version > VERSION:
            raise CheckpointError(
                f"{path} has format version {version!s:.20}, and this release reads up to {VERSION}; "
                "upgrade deepspeed-ext"
            )
        stated = str(document.get("checksum"))
        if checksum(text.replace(stated.encode(), _UNSEALED.encode(), 1)) != stated:
            raise ValueError("its checksum does not match")
        return Manifest.model_validate(document)


def parse_index(text: bytes, path: Path, manifest: Manifest, rank: int) -> Index:
    with decoding(path):
        if checksum(text) != manifest.indexes[rank]:
            raise ValueError("its checksum does not match")
        index = Index.model_validate(json.loads(text))
        if len(index.cohorts) != len(manifest.cohorts):
            raise ValueError("it has other cohorts than the manifest")
        for key, entry in index.arrays.items():
            if len(entry.checksums) != -(-entry.count * entry.dtype.itemsize // manifest.block_size):
                raise ValueError(f"{key} does not have one checksum for each block")
        return index


def damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {clip(problem)}")


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Reports any error that a file's content causes as damage to that file."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        raise damaged(path, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".lstrip(": ")) from None
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError) as error:
        raise damaged(path, str(error)) from None


@contextmanager
def foreign_errors(problem: str, advice: str = "") -> Iterator[None]:
    """Reports any error as a ``CheckpointError``. Put it around another library's code that is given a file's data."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{problem}: {clip(repr(error))}{advice}") from error


def _disjoint_union(name: str, parts: list[Part]) -> Part | None:
    united = union(({name: part} for part in parts), widen=True).get(name)
    crosses = any(parts[0].crosses(part) for part in parts)
    if len(parts) > 1 and united and (crosses or united.numel != sum(part.numel for part in parts)):
        raise ValueError(f"some elements of {name} are listed twice")
    return united
