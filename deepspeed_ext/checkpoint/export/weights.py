"""Assembles full tensors from the ranks' slices, one tensor at a time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

import torch

from ...errors import CheckpointError
from ...ops.functional import newest_values
from ...selection import Part
from ..format.dtypes import convert
from ..format.schema import MASTER, WEIGHT, Parameter
from ..storage.matching import wrong_base
from ..storage.reader import Reader
from .base_model import BaseWeights
from .output_files import Item


class Weights:
    """Owns a checkpoint's reader and, optionally, its base model, and reads full tensors from the two."""

    def __init__(self, reader: Reader, base: BaseWeights | None = None) -> None:
        self.reader = reader
        self.base = base
        self._mastered: dict[str, list[Part]] = defaultdict(list)
        for cohort in reader.manifest.cohorts:
            for name, part in cohort.rows.items():
                self._mastered[name].append(part)
        sizes: Counter[torch.dtype] = Counter()
        for parameter in reader.manifest.parameters:
            sizes[parameter.dtype] += parameter.numel * parameter.dtype.is_floating_point
        self.main_dtype = max(sizes, key=sizes.__getitem__)

    def output_dtype(self, own: torch.dtype, requested: torch.dtype | None) -> torch.dtype:
        """Chooses a tensor's dtype. One that the model keeps wider than the rest, like a router's bias, stays wide."""
        if requested is None or not own.is_floating_point:
            return own
        return own if own.itemsize > max(self.main_dtype.itemsize, requested.itemsize) else requested

    def available(self) -> list[Parameter]:
        return [p for p in self.reader.manifest.parameters if self.base is not None or not p.omitted]

    def buffers(self, dtype: torch.dtype | None) -> dict[str, torch.Tensor]:
        """Returns the buffers that rank 0 saved."""
        return {
            name: convert(value, self.output_dtype(value.dtype, dtype), name)
            for name, value in self.reader.value(0, "module").items()
            if torch.is_tensor(value)
        }

    def items(self, parameters: Iterable[Parameter], dtype: torch.dtype | None) -> list[Item]:
        """Lists these parameters and all buffers for writing, under the names that they had in the model."""
        items = [
            Item(p.names, p.shape, self.output_dtype(p.dtype, dtype), partial(self.tensor, p, dtype))
            for p in parameters
        ]
        return items + [Item.of(name, buffer) for name, buffer in self.buffers(dtype).items()]

    def tensor(self, parameter: Parameter, dtype: torch.dtype | None) -> torch.Tensor:
        """Returns the full tensor in ``dtype``, or else in the model's dtype, using the masters where they exist."""
        dtype = self.output_dtype(parameter.dtype, dtype)
        if parameter.omitted:
            return convert(self._from_base(parameter), dtype, parameter.name)
        for stored in parameter.parts:
            self.reader.check_present(WEIGHT, parameter.name, stored.rows)
        mastered = self._mastered[parameter.name]
        # The comparison with the masters below needs the weights in the model's dtype.
        whole = torch.empty(parameter.numel, dtype=parameter.dtype if mastered else dtype, device="cpu")
        for stored in parameter.parts:
            for where, chunk in self._chunks(WEIGHT, parameter.name, stored.rows):
                whole[where] = convert(chunk, whole.dtype, parameter.name)
        if whole.dtype == dtype:
            return whole.view(parameter.shape)
        result = convert(whole, dtype, parameter.name)
        for part in mastered:
            for where, master in self._chunks(MASTER, parameter.name, part):
                result[where] = convert(newest_values(master, whole[where]), dtype, parameter.name)
        return result.view(parameter.shape)

    def _chunks(self, field: str, name: str, part: Part) -> Iterator[tuple[slice | torch.Tensor, torch.Tensor]]:
        """Yields an array in chunks, each with its flat positions in the tensor."""
        starts, lengths = torch.from_numpy(part.runs()).T
        ends = lengths.cumsum(0)
        for offset, chunk in self.reader.read(field, name, part):
            if len(ends) == 1:
                yield slice(first := int(starts[0]) + offset, first + len(chunk)), chunk
            else:
                packed = torch.arange(offset, offset + len(chunk), device="cpu")
                yield packed + (starts + lengths - ends)[torch.bucketize(packed, ends, right=True)], chunk

    def _from_base(self, parameter: Parameter) -> torch.Tensor:
        if self.base is None:
            raise CheckpointError(f"{self.reader.path} leaves out {parameter.name}, and no base model was given")
        whole = self.base.find(parameter, self.reader.manifest)
        if whole is None:
            raise wrong_base(self.reader, [parameter])
        return whole
