"""Gives linear layers and embeddings a backward that works out only the gradient of their trainable part.

Each row or column of a weight's gradient is independent of the others, so leaving the frozen ones out changes nothing.
The gradient of an input feature needs only that feature, so the forward need not keep the others either. Any other use
of the weight gives a whole gradient as usual, and the two are added.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .. import compat
from ..model.foreign_hooks import foreign_hooks
from ..runtime.window import GradientWindow
from ..selection import Part
from ..selection.matrices import plain_input_dim
from .packed_functions import Route, packed_embedding, packed_linear

_ROUTE = "_deepspeed_ext_route"

Receiver = Callable[[nn.Parameter, torch.Tensor], None]
"""Takes a packed gradient, to be reduced once autograd has reached the parameter."""


class PackedBackward:
    """Owns the ``forward`` attributes that it has set on modules, and each such module's ``Route``."""

    def __init__(self, model: nn.Module, receiver: Receiver | None, window: GradientWindow) -> None:
        """Without a ``receiver``, gradients go to ``param.grad``, padded with zeros."""
        self._model, self._receiver, self._window = model, receiver, window
        self._routes: dict[nn.Module, Route] = {}
        self._hook: RemovableHandle | None = None

    def follow(self, parts: Mapping[nn.Parameter, Part]) -> None:
        """Serves the modules whose weights have these packed parts. An unchanged part keeps its route."""
        before, self._routes = self._routes, {}
        for module, old in before.items():
            old.is_current = False
            del vars(module)[_ROUTE]
            if _has_our_forward(module):
                del module.forward
        for module in self._model.modules() if parts else ():
            weight: Any = dict.get(module._parameters, "weight")
            if weight in parts and self._can_serve(module, weight, parts[weight]):
                route = before.get(module)
                if route is None or route.weight is not weight or route.part != parts[weight]:
                    deliver = self._deliver if self._receiver else None
                    route = Route(weight, parts[weight], plain_input_dim(module), deliver)
                route.is_current = True
                self._routes[module] = vars(module)[_ROUTE] = route
                module.forward = MethodType(forward, module)
        self._note_hooks()
        if self._routes and self._hook is None:
            # A function, which a deep copy of the model shares and does not follow into the engine.
            self._hook = self._model.register_forward_pre_hook(lambda *_: self._note_hooks())
        elif self._hook and not self._routes:
            self._hook.remove()
            self._hook = None

    @torch.compiler.disable
    def _note_hooks(self) -> None:
        for route in self._routes.values():
            route.was_hooked = bool(foreign_hooks(route.weight))

    def _can_serve(self, module: nn.Module, weight: nn.Parameter, part: Part) -> bool:
        # A leaf module's gradients are reduced together, from ``param.grad``.
        if compat.leaf_module_of(weight) or ("forward" in vars(module) and not _has_our_forward(module)):
            return False
        input_dim = plain_input_dim(module)
        is_table = type(module).forward is nn.Embedding.forward and not module.sparse and not part.dim
        return part.dim == input_dim or (self._receiver is not None and (is_table or input_dim is not None))

    def _deliver(self, weight: nn.Parameter, packed: torch.Tensor) -> None:
        assert self._receiver
        self._receiver(weight, self._window.averaged(packed))


def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """It has this name so that a pickled module comes back with the ``forward`` of its class."""
    route = getattr(module, _ROUTE, None)
    if route is None or len(args) != 1 or kwargs or not route.serves(module.weight, args[0]):
        return type(module).forward(module, *args, **kwargs)
    if route.input_dim is None:
        return packed_embedding(args[0], module, route)
    return packed_linear(args[0], module.weight, module.bias, route)


def _has_our_forward(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "__func__", None) is forward
