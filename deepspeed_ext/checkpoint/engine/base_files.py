"""Checks against the base model's files that the untrained rows of an embedding or a head are really there.

Scripts often fill or edit those tensors before ``initialize``, which leaves no mark. To leave them out would lose them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from torch import nn

from ...distributed.collectives import Group, broadcast_object
from ...schedules.layers import find_layers
from ...selection import Part, TensorInfo
from ..export.base_model import BaseWeights, folders_of_base
from ..export.hugging_face import describe
from ..format.schema import parameter_record

Remainder = tuple[TensorInfo, Part, str]
"""A tensor, its part that may have changed, and the fingerprint of the rest."""


class BaseFiles:
    """Remembers which remainders the files have. Only rank 0 reads the files, once for each remainder."""

    def __init__(self) -> None:
        self._has: dict[tuple[str, str], bool] = {}

    def lacking(self, model: nn.Module, remainders: list[Remainder], group: Group, rank: int) -> set[TensorInfo]:
        """Call it on every rank."""
        by_key = {(tensor.name, text): (tensor, part, text) for tensor, part, text in remainders}
        if unknown := {key: remainder for key, remainder in by_key.items() if key not in self._has}:
            self._has |= broadcast_object(group, {} if rank else _look_up(model, unknown))
        return {tensor for key, (tensor, _, _) in by_key.items() if not self._has[key]}


def _look_up(model: nn.Module, remainders: Mapping[tuple[str, str], Remainder]) -> dict[tuple[str, str], bool]:
    try:
        described = describe(model)
        if (folder := next(folders_of_base(described), None) if described else None) is None:
            # Without files the model is taken on trust, unless it has adapters: their export needs whole tensors.
            return dict.fromkeys(remainders, not (described and described.adapters))
        layers, base = tuple(f"{path}." for path in find_layers(model)), functools.cache(lambda: BaseWeights(folder))
        return {key: key[0].startswith(layers) or _is_in(base(), *remainder) for key, remainder in remainders.items()}
    except Exception:  # the other ranks are waiting, and to save the whole tensor is always right
        return dict.fromkeys(remainders, False)


def _is_in(base: BaseWeights, tensor: TensorInfo, part: Part, fingerprint: str) -> bool:
    dtype = tensor.param.dtype
    records = {"fingerprint": fingerprint, "changeable": part, "base_fingerprint": fingerprint}
    return base.search(parameter_record(tensor.names, tensor.shape, dtype, ((part, dtype),), **records)) is not None
