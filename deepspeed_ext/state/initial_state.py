"""The state that an optimizer's constructor has made for each parameter, such as APOLLO's seeds.

The optimizer steps our masters and not the parameters that it was built with, so each fresh master gets a copy.
"""

from __future__ import annotations

import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from ..compat import full_shape
from ..errors import UnsupportedError
from ..selection import Part
from .inner_optimizer import state_of
from .nested import arrays_in, map_arrays
from .placement import look_up

# An engine empties the optimizer's state, and a second engine may be built from the same optimizer.
_of_optimizers: WeakKeyDictionary[Optimizer, dict[torch.Tensor, dict[str, Any]]] = WeakKeyDictionary()


class InitialState:
    """Keeps that state on the host. Make it while the optimizer's groups still list their parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._by_param = _of_optimizers.setdefault(optimizer, {})
        known = look_up(optimizer)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        for number, param in enumerate(params, start=1):
            if known and known.module.startswith("apollo_torch"):  # it seeds only what requires a gradient at first
                self._by_param.setdefault(param, {"seed": number})
            entries = dict(state_of(optimizer, param))
            # Our masters start afresh also if the optimizer has stepped before. The rule makes Adagrad's state.
            if not entries or entries.get("step") or isinstance(optimizer, torch.optim.Adagrad):
                continue
            if param.shape != full_shape(param) and arrays_in(entries):
                raise UnsupportedError(
                    f"the constructor of {type(optimizer).__name__} has made state for parameters that ZeRO-3 had "
                    "already partitioned, so it has the wrong shapes. Build the model outside zero.Init"
                )
            self._by_param.setdefault(param, {}).update(map_arrays(entries, lambda array: array.detach().cpu()))

    def of(self, param: torch.Tensor, part: Part, like: torch.Tensor) -> dict[str, Any]:
        """Returns a copy for a master like ``like``, which holds ``part`` of the parameter."""

        def fitted(array: torch.Tensor) -> torch.Tensor:
            if array.shape == part.shape and not part.is_whole:
                array = array.index_select(part.dim, torch.from_numpy(part.listed()))
            return array.to(like.device, like.dtype if array.is_floating_point() else None)

        return map_arrays(copy.deepcopy(self._by_param.get(param, {})), fitted)
