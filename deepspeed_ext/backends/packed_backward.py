"""Gives linear layers, embeddings and fused experts a backward for only the gradient of their trainable part.

Each row or column of a weight's gradient is independent of the others, so leaving the frozen ones out changes nothing.
The gradient of an input feature needs only that feature, so the forward need not keep the others either. Any other use
of the weight gives a whole gradient as usual, and the two are added.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..model.foreign_hooks import foreign_hooks
from ..runtime.window import GradientWindow
from ..selection import Part
from ..selection.matrices import class_forward, input_dim, plain_input_dim
from .packed_experts import are_fused_experts, packed_experts
from .packed_functions import Route, packed_embedding, packed_linear

_ROUTES = "_deepspeed_ext_routes"

Receiver = Callable[[nn.Parameter, torch.Tensor], None]
"""Takes a packed gradient, to be reduced once autograd has reached the parameter."""


class PackedBackward:
    """Owns the ``forward`` attributes that it has set on modules, and each such module's routes."""

    def __init__(self, model: nn.Module, receiver: Receiver | None, window: GradientWindow) -> None:
        """Without a ``receiver``, gradients go to ``param.grad``, padded with zeros."""
        self._model, self._receiver, self._window = model, receiver, window
        self._routes: dict[nn.Module, list[Route]] = {}
        self._hook: RemovableHandle | None = None

    def follow(self, parts: Mapping[nn.Parameter, Part]) -> None:
        """Serves the modules whose weights have these packed parts. An unchanged part keeps its route."""
        before, self._routes = self._routes, {}
        for module, routes in before.items():
            for old in routes:
                old.is_current = False
            del vars(module)[_ROUTES]
            if _has_our_forward(module):
                del module.forward
        for module in self._model.modules() if parts else ():
            known = {(route.weight, route.part): route for route in before.get(module, ())}
            routes = [
                known.get((weight, part)) or Route(weight, part, dim, self._deliver if self._receiver else None)
                for weight, part, dim in self._servable(module, parts)
            ]
            for route in routes:
                route.is_current = True
            if routes:
                self._routes[module] = vars(module)[_ROUTES] = routes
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
        for route in chain.from_iterable(self._routes.values()):
            route.was_hooked = bool(foreign_hooks(route.weight))

    def _servable(
        self, module: nn.Module, parts: Mapping[nn.Parameter, Part]
    ) -> Iterator[tuple[nn.Parameter, Part, int | None]]:
        """Yields each of the module's weights that can have a packed backward, its part and its input dimension."""
        own: dict[str, Any] = {key: param for key, param in module._parameters.items() if param in parts}
        if not own or "forward" in vars(module):
            return
        if are_fused_experts(module):
            for key, weight in own.items():
                if (dim := input_dim(module, key)) is not None and parts[weight].dim in (0, dim):
                    yield weight, parts[weight], dim
        elif "weight" in own:
            part, dim = parts[own["weight"]], plain_input_dim(module)
            is_table = class_forward(module) is nn.Embedding.forward and not module.sparse and not part.dim
            if part.dim == dim or (self._receiver is not None and (is_table or dim is not None)):
                yield own["weight"], part, dim

    def _deliver(self, weight: nn.Parameter, packed: torch.Tensor) -> None:
        assert self._receiver
        self._receiver(weight, self._window.averaged(packed))


def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """It has this name so that a pickled module comes back with the ``forward`` of its class."""
    routes = getattr(module, _ROUTES, (None,))
    if (route := routes[0]) is not None and len(route.part.shape) == 3:
        # Also without gradients, since a checkpoint's two forwards must agree. The user may have chosen another kernel.
        if are_fused_experts(module) and (module.training or torch.is_grad_enabled()):
            return packed_experts(module, routes, *args, **kwargs)
    elif route is not None and len(args) == 1 and not kwargs and route.serves(module.weight, args[0]):
        if route.input_dim is None:
            return packed_embedding(args[0], module, route)
        return packed_linear(args[0], module.weight, module.bias, route)
    return type(module).forward(module, *args, **kwargs)


def _has_our_forward(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "__func__", None) is forward
