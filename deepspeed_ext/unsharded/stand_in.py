"""A tensor that has a whole parameter's shape and no memory, so that code written for whole models can run on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ..compat import full_shape, own_parameter
from ..errors import UnsupportedError, name_some


class StandIn(torch.Tensor):
    """Any operation on it calls ``read`` for the values. A ``copy_`` into it calls ``write``, if there is one."""

    source: torch.Tensor
    """The tensor that this one stands for."""
    read: Callable[[], torch.Tensor]
    write: Callable[[torch.Tensor], None] | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        source: torch.Tensor,
        read: Callable[[], torch.Tensor],
        write: Callable[[torch.Tensor], None] | None = None,
        shape: torch.Size | None = None,
    ) -> StandIn:
        shape = full_shape(source) if shape is None else shape
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=source.dtype, device=torch.device("cpu"))
        self.source, self.read, self.write = source, read, write
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args else None
        if isinstance(first, StandIn):
            if func is torch.ops.aten.detach.default:
                return StandIn(first.source, first.read, first.write, first.shape)
            if func is torch.ops.aten.copy_.default and first.write:
                first.write(args[1].read() if isinstance(args[1], StandIn) else args[1])
                return first
        args, kwargs = tree_map_only(StandIn, lambda stand_in: stand_in.read(), (args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def replaced_parameters(module: nn.Module, replacements: Mapping[nn.Parameter, torch.Tensor]) -> Iterator[None]:
    """Inside the block the module holds the replacements, under every name of each parameter."""
    others = {param: nn.Parameter(other, param.requires_grad) for param, other in replacements.items()}
    places = [
        (f"{path}.{key}" if path else key, owner, key, param)
        for path, owner in module.named_modules()
        for key, param in owner._parameters.items()
        if param is not None and param in others
    ]
    for _, owner, key, param in places:
        owner._parameters[key] = others[param]
    try:
        yield
        if assigned := [name for name, owner, key, param in places if own_parameter(owner, key) is not others[param]]:
            raise UnsupportedError(f"the model assigns new objects to {name_some(assigned)}, which ZeRO-3 has sharded")
    finally:
        for _, owner, key, param in places:
            owner._parameters[key] = param
