"""A backward for the fused experts of transformers that works out only the gradient of their trainable part.

transformers can run any such module as two grouped matrix products over the tokens, sorted by expert. We have it do
that, and supply the product. See Note [Packed gradients].
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from .. import compat
from ..selection.matrices import class_forward
from .packed_functions import Route

_LIBRARY = "transformers.integrations.moe"
_PRODUCT = "_grouped_linear"
_ARGUMENTS = ["input", "weight", "offs", "bias", "is_transposed"]
_WITH_GROUPED_PRODUCT = ("auto", "grouped_mm")
_WITH_PRODUCT_FOR_EACH = (None, "eager", "batched_mm")

_Product = Callable[..., torch.Tensor]


def are_fused_experts(module: nn.Module) -> bool:
    """Whether transformers chooses how the module runs, and has not been told to use a kernel of another library."""
    product = getattr(sys.modules.get(_LIBRARY), _PRODUCT, None)
    is_theirs = getattr(getattr(class_forward(module), "__code__", None), "co_filename", "").endswith("moe.py")
    if not (is_theirs and product and hasattr(module, "is_transposed") and hasattr(module, "config")):
        return False
    is_plain = _implementation(module) in (*_WITH_GROUPED_PRODUCT, *_WITH_PRODUCT_FOR_EACH)
    return is_plain and list(inspect.signature(product).parameters) == _ARGUMENTS


@torch.compiler.disable
def packed_experts(module: nn.Module, routes: Sequence[Route], *args: Any, **kwargs: Any) -> torch.Tensor:
    library = sys.modules[_LIBRARY]
    # The grouped kernel refuses some shapes, which may be why the user has chosen another implementation.
    multiply = getattr(library, _PRODUCT) if _implementation(module) in _WITH_GROUPED_PRODUCT else _product_for_each

    def product(inputs: Any, weight: Any, offs: Any, bias: Any = None, is_transposed: bool = False) -> torch.Tensor:
        route = next((route for route in routes if route.serves(weight, inputs)), None)
        multiply_here = partial(multiply, offs=offs)
        if route is None:
            outputs = multiply_here(inputs, weight, is_transposed=is_transposed)
        else:
            segments = list(pairwise([0, *offs.tolist()]))
            if route.picks_inputs:
                experts, kept = list(range(len(segments))), inputs.index_select(1, route.indices)
            else:
                experts = route.part.listed().tolist()
                kept = torch.cat([inputs[slice(*segments[expert])] for expert in experts])
            own = [segments[expert] for expert in experts]
            outputs = _PackedExperts.apply(weight, inputs, kept, route, multiply_here, is_transposed, own)
        return outputs if bias is None else outputs + bias.to(outputs.dtype)

    with compat.rebound(library, _PRODUCT, product):
        return library.grouped_mm_experts_forward(module, *args, **kwargs)


def _implementation(module: Any) -> str | None:
    return getattr(module.config, "_experts_implementation", None)


def _product_for_each(
    inputs: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor, is_transposed: bool
) -> torch.Tensor:
    ends = offs.tolist()
    sizes = [stop - start for start, stop in pairwise([0, *ends])]
    pairs = zip(inputs.to(weight.dtype).split(sizes), weight.unbind(), strict=True)
    return torch.cat([tokens @ (matrix if is_transposed else matrix.T) for tokens, matrix in pairs])


class _PackedExperts(torch.autograd.Function):
    """``kept`` has the tokens of the experts that train, or the trainable features of all. They lie in ``segments``."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Any,
        inputs: Any,
        kept: Any,
        route: Route,
        multiply: _Product,
        is_transposed: bool,
        segments: Any,
    ) -> Any:
        ctx.save_for_backward(weight if inputs.requires_grad else None, kept)
        ctx.route, ctx.multiply, ctx.is_transposed, ctx.segments = route, multiply, is_transposed, segments
        return multiply(inputs, weight.detach(), is_transposed=is_transposed).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        gradient, (weight, kept), route = gradients[0].contiguous(), ctx.saved_tensors, ctx.route
        tokens = kept.to(gradient.dtype).split([stop - start for start, stop in ctx.segments])
        pairs = zip(tokens, (gradient[start:stop] for start, stop in ctx.segments), strict=True)
        packed = torch.stack([own.T @ outputs if ctx.is_transposed else outputs.T @ own for own, outputs in pairs])
        of_weight = of_inputs = None
        if route.takes(ctx.next_functions[0][0]):
            route.hand_over(packed)
        else:  # the frozen part counts as parameters without a gradient
            of_weight = packed.new_zeros(route.part.shape).index_copy(route.dim, route.indices, packed)
        if weight is not None:
            of_inputs = ctx.multiply(gradient, weight, is_transposed=not ctx.is_transposed)
        return of_weight, of_inputs, None, None, None, None, None
