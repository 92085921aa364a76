"""Assembles full tensors from the ranks' slices, one tensor at a time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial

import torch

from ... import ops
from ...errors import CheckpointError
from ...ops.functional import newest_values
from ...selection import Part
from ...state.tables import table_of
from ..format.dtypes import convert
from ..format.schema import MASTER, WEIGHT, Parameter
from ..storage.matching import wrong_base
from ..storage.reader import Reader
from .base_model import BaseWeights, folders_of_base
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
        """A tensor that is stored in part counts, so that a reader raises instead of losing what has trained."""
        return [p for p in self.reader.manifest.parameters if self.base is not None or p.parts or not p.omitted]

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

    def tensor(self, parameter: Parameter, dtype: torch.dtype | None, base: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the full tensor in ``dtype``, or else in the model's dtype, using the masters where they exist.

        ``base`` has the omitted elements, if the caller has checked them already.
        """
        dtype, name = self.output_dtype(parameter.dtype, dtype), parameter.name
        for stored in parameter.parts:
            self.reader.check_present(WEIGHT, name, stored.rows)
        mastered = self._mastered[name]
        # The comparison with the masters below needs the weights in the model's dtype.
        first_dtype = parameter.dtype if mastered else dtype
        if parameter.omitted:
            known = self._from_base(parameter) if base is None else base.detach().to("cpu", parameter.dtype)
            whole = convert(known, first_dtype, name).flatten()
            whole = whole.clone() if parameter.parts else whole
        else:
            whole = torch.empty(parameter.numel, dtype=first_dtype, device="cpu")
        for stored in parameter.parts:
            for table, chunk in self._chunks(WEIGHT, name, stored.rows):
                ops.scatter(convert(chunk, whole.dtype, name), table, whole, compiled=False)
        if whole.dtype == dtype:
            return whole.view(parameter.shape)
        result = convert(whole, dtype, name)
        for part in mastered:
            for table, master in self._chunks(MASTER, name, part):
                ops.gather(whole, table, weights := whole.new_empty(len(master)), compiled=False)
                ops.scatter(convert(newest_values(master, weights), dtype, name), table, result, compiled=False)
        return result.view(parameter.shape)

    def _chunks(self, field: str, name: str, part: Part) -> Iterator[tuple[ops.Table, torch.Tensor]]:
        """Yields an array in chunks, each with its place in the flat tensor."""
        table = table_of(part)
        return (
            (table.cut(offset, offset + len(chunk)), chunk) for offset, chunk in self.reader.read(field, name, part)
        )

    @cached_property
    def known_base(self) -> BaseWeights | None:
        """The given base model, or else the one that the run loaded, if its files are on this machine."""
        model = self.reader.manifest.hugging_face
        for folder in folders_of_base(model) if model and self.base is None else ():
            with suppress(CheckpointError):
                return BaseWeights(folder)
        return self.base

    def _from_base(self, parameter: Parameter) -> torch.Tensor:
        base = self.known_base if parameter.parts else self.base
        if base is None:
            what = f"the untrained {parameter.left_out.noun} of {parameter.name}" if parameter.parts else parameter.name
            raise CheckpointError(
                f"{self.reader.path} leaves out {what}, and no base model was given; name it with "
                "`deepspeed-ext export --base`, or with read_state_dict's base="
            )
        whole = base.find(parameter, self.reader.manifest)
        if whole is None:
            raise wrong_base(self.reader, [parameter])
        return whole
