"""The autograd functions behind ``PackedBackward``.

Note [Packed gradients]
    Autograd insists that a gradient has the shape of its tensor. So these functions hand the packed gradient to the
    backend themselves and give autograd None, which still runs the parameter's hooks. If someone needs the weight's
    shape, such as a foreign hook or ``torch.autograd.grad``, they return a whole gradient instead.

    ``torch.compile`` cannot trace that decision. A compiled backward calls an operator that makes it at run time, and
    whose result is the gradient of a scalar *anchor*, so that the compiler does not take the call for dead code.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from .. import compat
from ..errors import UnsupportedError
from ..model.foreign_hooks import foreign_hooks
from ..runtime.window import accumulates
from ..selection import Part

_numbers, _calls = itertools.count(), itertools.count()
_routes: WeakValueDictionary[int, Route] = WeakValueDictionary()


class Route:
    """The trainable part of one module's weight, and where its gradient goes. See Note [Packed gradients]."""

    def __init__(
        self,
        weight: nn.Parameter,
        part: Part,
        input_dim: int | None,
        deliver: Callable[[nn.Parameter, torch.Tensor], None] | None,
    ) -> None:
        """``input_dim`` is None for an embedding."""
        self.weight, self.part, self.input_dim, self.deliver = weight, part, input_dim, deliver
        self.dim, self.picks_inputs, self.delivers = part.dim, part.dim == input_dim, deliver is not None
        self.drops_inputs = self.picks_inputs or len(part.shape) == 3
        """Whether a forward keeps too little for the whole gradient, as that of fused experts always does."""
        self.indices = torch.from_numpy(part.listed()).to(compat.current_device())
        self.is_current = True
        """False once a switch has changed the part. A graph from before the switch may still refer to this route."""
        self.was_hooked = False
        """Whether the weight had a foreign hook when the model's forward began. A compiled graph cannot look."""
        # The number is a tensor's value, so that one compiled graph serves every layer and every draw of a size.
        _routes[number := next(_numbers)] = self
        self.anchor = torch.tensor(number, dtype=torch.float64, device="cpu", requires_grad=True)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of a module belongs to no engine, and gets None."""
        return type(None), ()

    def serves(self, weight: Any, inputs: Any) -> bool:
        """Whether this call of the module can have the packed backward."""
        if weight is not self.weight or not (torch.is_grad_enabled() and weight.requires_grad):
            return False
        if torch.compiler.is_compiling():
            return not self.was_hooked and type(inputs) is torch.Tensor
        if torch.overrides.has_torch_function((inputs, weight)) or torch._C._are_functorch_transforms_active():
            return False
        is_dense = inputs.layout == torch.strided and not inputs.is_nested
        return is_dense and not (self.drops_inputs and foreign_hooks(weight))

    def takes(self, accumulator: torch.autograd.graph.Node) -> bool:
        """Whether the running backward may deliver the packed gradient, since nobody needs a whole one."""
        return self.delivers and self.is_current and accumulates(accumulator) and not foreign_hooks(self.weight)

    def hand_over(self, packed: torch.Tensor) -> None:
        assert self.deliver
        self.deliver(self.weight, packed)


def packed_linear(inputs: torch.Tensor, weight: Any, bias: torch.Tensor | None, route: Route) -> torch.Tensor:
    # These are differentiable, for a backward through the backward.
    kept = inputs.reshape(-1, inputs.shape[-1])
    if route.picks_inputs:
        kept = kept.index_select(1, route.indices)
    if not inputs.is_meta and torch.is_autocast_enabled(kind := inputs.device.type) and kept.dtype != torch.float64:
        kept = kept.to(torch.get_autocast_dtype(kind))
    anchor = route.anchor if route.delivers and torch.compiler.is_compiling() else None
    # The indices of kept features are saved with them, in case a checkpoint recomputes both after a switch.
    features = route.indices if route.picks_inputs else None
    return _PackedLinear.apply(weight, inputs, bias, kept, features, anchor, route)


class _PackedLinear(torch.autograd.Function):
    """``kept`` is the input as a matrix, or only its trainable features."""

    @staticmethod
    def forward(
        ctx: Any, weight: Any, inputs: Any, bias: Any, kept: Any, features: Any, anchor: Any, route: Route
    ) -> Any:
        ctx.save_for_backward(weight if inputs.requires_grad else None, kept, features, anchor)
        ctx.route, ctx.shape = route, tuple(weight.shape)
        ctx.by_inputs, ctx.by_bias = inputs.requires_grad, bias is not None and bias.requires_grad
        # Autocast would cache its copy of a parameter, without a gradient, for other uses of that parameter.
        weight, bias = weight.detach(), None if bias is None else bias.detach()
        if route.input_dim == 1:
            return nn.functional.linear(inputs, weight, bias).detach()
        flat = torch.addmm(bias, inputs.reshape(-1, inputs.shape[-1]), weight)
        return flat.view(*inputs.shape[:-1], flat.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        (gradient,), (weight, kept, features, anchor), route = gradients, ctx.saved_tensors, ctx.route
        flat = gradient.reshape(-1, gradient.shape[-1])
        delivers = anchor is not None or (route.delivers and route.takes(ctx.next_functions[0][0]))
        outputs = flat.index_select(1, route.indices) if delivers and not route.picks_inputs else flat
        product = outputs.T @ kept if route.input_dim == 1 else kept.T @ outputs
        of_weight = of_inputs = of_anchor = None
        if anchor is not None:
            of_anchor = _deliver_compiled(product, anchor, _distinct_number())
        elif delivers:
            route.hand_over(product)
        elif route.picks_inputs:  # the frozen features were not kept, and count as parameters without a gradient
            of_weight = product.new_zeros(ctx.shape).index_copy(route.dim, features, product)
        else:
            of_weight = product
        if ctx.by_inputs:
            of_inputs = gradient @ (weight if route.input_dim == 1 else weight.T).to(gradient.dtype)
        return of_weight, of_inputs, flat.sum(0) if ctx.by_bias else None, None, None, of_anchor, None


@torch.compiler.assume_constant_result
def _distinct_number() -> int:
    """The compiler would merge two deliveries of equal gradients, as in ``layer(x) + layer(x)``."""
    return next(_calls)


@torch.library.custom_op("deepspeed_ext::deliver", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _deliver_compiled(packed: torch.Tensor, anchor: torch.Tensor, call: int) -> torch.Tensor:
    route = _routes.get(int(anchor))
    if route is None or not route.is_current or foreign_hooks(route.weight):
        raise UnsupportedError(
            "a compiled layer has computed the gradient of only some rows or columns. Between a forward and its "
            "backward, do not change that part, and do not register a gradient hook on the weight"
        )
    if _will_accumulate(route.weight):
        route.hand_over(packed.clone())  # the compiler reuses the memory
    return torch.zeros_like(anchor)


_deliver_compiled.register_fake(lambda packed, anchor, call: torch.empty_like(anchor))


def _will_accumulate(weight: nn.Parameter) -> bool:
    # Inside an operator autograd is switched off, so the node is looked up on the compiled function's own.
    edges = torch._C._current_autograd_node().next_functions
    accumulator = next((node for node, _ in edges if getattr(node, "variable", None) is weight), None)
    try:
        return accumulator is not None and torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:
        raise UnsupportedError(
            "torch.autograd.grad cannot give the gradient of a compiled layer's weight of which only some rows or "
            "columns train; call backward(), and read it with safe_get_full_grad"
        ) from None


@torch.compiler.disable
def packed_embedding(tokens: torch.Tensor, module: nn.Embedding, route: Route) -> torch.Tensor:
    return _PackedEmbedding.apply(module.weight, tokens, module, route)


class _PackedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Any, tokens: Any, module: nn.Embedding, route: Route) -> Any:
        ctx.save_for_backward(tokens)
        ctx.module, ctx.route = module, route
        return nn.Embedding.forward(module, tokens).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        (gradient,), (tokens,), route = gradients, ctx.saved_tensors, ctx.route
        size, by_frequency = route.part.length, ctx.module.scale_grad_by_freq
        padding = -1 if ctx.module.padding_idx is None else ctx.module.padding_idx % size
        scatter = torch.ops.aten.embedding_dense_backward
        if not route.takes(ctx.next_functions[0][0]):
            return scatter(gradient, tokens, size, padding, by_frequency), None, None, None
        # The frozen rows all become one more, which counts as padding.
        indices, tokens = route.indices, tokens.long().contiguous()
        places = torch.searchsorted(indices, tokens).clamp_(max=(count := len(indices)) - 1)
        places.masked_fill_((indices[places] != tokens) | (tokens == padding), count)
        route.hand_over(scatter(gradient, places, count + 1, count, by_frequency)[:count])
        return None, None, None, None
