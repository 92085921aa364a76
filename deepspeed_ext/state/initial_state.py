"""The state that an optimizer's constructor has made for each parameter, such as APOLLO's seeds.

The optimizer steps our masters and not the parameters that it was built with, so each fresh master gets a copy.
"""

from __future__ import annotations

import copy
import zlib
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from ..compat import full_shape
from ..errors import UnsupportedError
from ..selection import Part, TensorInfo
from .inner_optimizer import state_of
from .nested import arrays_in, map_arrays
from .placement import look_up, suits_muon

# An engine empties the optimizer's state, and a second engine may be built from the same optimizer.
_of_optimizers: WeakKeyDictionary[Optimizer, dict[torch.Tensor, dict[str, Any]]] = WeakKeyDictionary()


class InitialState:
    """Keeps that state on the host. Make it while the optimizer's groups still list their parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._by_param = _of_optimizers.setdefault(optimizer, {})
        self._library = known.module.partition(".")[0] if (known := look_up(optimizer)) else None
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            entries = dict(state_of(optimizer, param))
            if not entries or isinstance(optimizer, torch.optim.Adagrad):  # the rule makes Adagrad's state
                continue
            if param.shape != full_shape(param) and arrays_in(entries):
                raise UnsupportedError(
                    f"the constructor of {type(optimizer).__name__} has made state for parameters that ZeRO-3 had "
                    "already partitioned, so it has the wrong shapes. Build the model outside zero.Init"
                )
            # Our masters start afresh also if the optimizer has stepped before.
            if not entries.get("step") and not any(_is_learnt(array, param) for array in arrays_in(entries)):
                self._by_param[param] = map_arrays(entries, partial(_in_short, param))

    def of(self, tensor: TensorInfo, part: Part, master: torch.Tensor) -> dict[str, Any]:
        """Returns a copy for ``master``, which is this part of the tensor as the optimizer sees it."""

        def fitted(array: torch.Tensor) -> torch.Tensor:
            if array.is_meta:
                return master.detach().clone()
            values = array[(0,) * array.dim()].expand(master.shape) if array.shape == part.shape else array
            return values.to(master.device, master.dtype if array.is_floating_point() else None).clone(
                memory_format=torch.contiguous_format
            )

        return map_arrays(copy.deepcopy(self._by_param.get(tensor.param) or self._made_up(tensor)), fitted)

    def _made_up(self, tensor: TensorInfo) -> dict[str, Any]:
        """These constructors make state only for the parameters that they are given and that require a gradient."""
        if self._library == "apollo_torch":
            return {"seed": zlib.crc32(tensor.name.encode())}
        return {"use_muon": len(tensor.shape) == 2 and suits_muon(tensor)} if self._library == "llamafactory" else {}


def _is_constant(array: torch.Tensor) -> bool:
    return bool((array == array.flatten()[:1]).all())


def _is_learnt(array: torch.Tensor, param: torch.Tensor) -> bool:
    return array.shape == param.shape and not _is_constant(array) and not _is_copy(array, param)


def _is_copy(array: torch.Tensor, param: torch.Tensor) -> bool:
    return array.shape == param.shape and torch.equal(array.to(param), param)


def _in_short(param: torch.Tensor, array: torch.Tensor) -> torch.Tensor:
    """A copy of the weights becomes a meta tensor, since each fresh start must copy the weights of its own time."""
    is_copy = _is_copy(array, param) and bool(array.any())  # zeros beside a zero bias are far more likely a moment
    if is_copy or array.shape != param.shape:
        return array.detach().to("meta" if is_copy else "cpu")
    return array.flatten()[0].to("cpu", copy=True).expand(array.shape)
