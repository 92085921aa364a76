"""For ``nn.Linear`` and ``nn.Embedding``, a backward that works out only the gradients of the trainable rows.

The whole gradient of a large vocabulary is a third of the head's arithmetic, and as much memory as its weight. Each row
of it is independent of the others, so leaving them out changes nothing. The forward is the module's own. Any other use
of the weight gives a whole gradient as usual, and the two are added.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .. import compat
from ..model.foreign_hooks import foreign_hooks
from ..runtime.window import GradientWindow, accumulates
from ..selection import Part


class RowGradients(Protocol):
    """Where the gradients of packed rows wait to be reduced."""

    @property
    def parts(self) -> Mapping[nn.Parameter, Part]: ...

    def add_computed(self, param: nn.Parameter, rows: torch.Tensor) -> None: ...


class RowBackward:
    """Owns the forward hooks that swap the backward in, and the indices of the rows on the device."""

    def __init__(self, model: nn.Module, reduction: RowGradients, window: GradientWindow) -> None:
        self._reduction = reduction
        self._window = window
        self._model = model
        self._indices: dict[nn.Parameter, torch.Tensor] = {}
        self._handles: dict[nn.Module, RemovableHandle] = {}

    def follow(self) -> None:
        """Hook the modules whose weights have packed slots."""
        for handle in self._handles.values():
            handle.remove()
        self._handles, self._indices, rows = {}, {}, self._reduction.parts
        # A function, which a deep copy of the module shares and does not follow into the optimizer.
        hook = torch.compiler.disable(lambda *call: self._after_forward(*call))
        for module in self._model.modules() if rows else ():
            weight = module._parameters.get("weight")
            # A leaf module's gradients are reduced together, from ``param.grad``.
            if _is_plain(module) and weight is not None and weight in rows and not compat.leaf_module_of(weight):
                self._indices[weight] = torch.from_numpy(rows[weight].row_indices()).to(weight.device)
                self._handles[module] = module.register_forward_hook(hook, prepend=True)

    def indices_for(self, weight: nn.Parameter, accumulator: torch.autograd.graph.Node) -> torch.Tensor | None:
        """The rows to work out, or None if someone else is going to look at the whole gradient."""
        return self._indices.get(weight) if accumulates(accumulator) and not foreign_hooks(weight) else None

    def add(self, weight: nn.Parameter, rows: torch.Tensor) -> None:
        self._reduction.add_computed(weight, self._window.averaged(rows))

    def _after_forward(self, module: Any, args: tuple[Any, ...], output: Any) -> torch.Tensor | None:
        handle = self._handles.get(module)
        if handle is None or len(args) != 1 or not (torch.is_grad_enabled() and module.weight.requires_grad):
            return None
        # Another hook that has run already, or a tensor subclass, may have made the output something else.
        first = next(iter(module._forward_hooks)) == handle.id and not nn.modules.module._global_forward_hooks
        ordinary = not torch.overrides.has_torch_function((args[0], module.weight)) and not args[0].is_nested
        if not (first and ordinary and _is_plain(module)) or torch._C._are_functorch_transforms_active():
            return None
        if isinstance(module, nn.Embedding):
            return _EmbeddingRows.apply(args[0], module.weight, [output], self, module)
        return _LinearRows.apply(args[0], module.weight, module.bias, [output], self)


def _is_plain(module: nn.Module) -> bool:
    forward = None if "forward" in vars(module) else type(module).forward
    return forward is nn.Linear.forward or (forward is nn.Embedding.forward and not module.sparse)


class _LinearRows(torch.autograd.Function):
    """The output comes in a list, which hides its own backward from autograd."""

    @staticmethod
    def forward(ctx: Any, inputs: Any, weight: Any, bias: Any, output: list[Any], owner: RowBackward) -> Any:
        ctx.save_for_backward(inputs.to(output[0].dtype))  # as autocast would have
        ctx.weight, ctx.version, ctx.owner = weight, weight._version, owner
        return output[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        (gradient,), (inputs,), weight = gradients, ctx.saved_tensors, ctx.weight
        if weight._version != ctx.version:
            raise RuntimeError("a weight that backward needs has been modified by an inplace operation")
        flat, flat_inputs = gradient.reshape(-1, gradient.shape[-1]), inputs.reshape(-1, inputs.shape[-1])
        indices = ctx.owner.indices_for(weight, ctx.next_functions[1][0])
        if indices is not None:
            ctx.owner.add(weight, flat.index_select(1, indices).T @ flat_inputs)
        return (
            gradient @ weight.to(gradient.dtype) if ctx.needs_input_grad[0] else None,
            flat.T @ flat_inputs if indices is None else None,
            flat.sum(0) if ctx.needs_input_grad[2] else None,
            None,
            None,
        )


class _EmbeddingRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Any, weight: Any, output: list[Any], owner: RowBackward, module: nn.Embedding) -> Any:
        ctx.save_for_backward(tokens)
        ctx.weight, ctx.owner, ctx.module = weight, owner, module
        return output[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        (gradient,), (tokens,), weight = gradients, ctx.saved_tensors, ctx.weight
        size, by_frequency = compat.full_shape(weight)[0], ctx.module.scale_grad_by_freq
        padding = -1 if ctx.module.padding_idx is None else ctx.module.padding_idx % size
        scatter = torch.ops.aten.embedding_dense_backward
        indices = ctx.owner.indices_for(weight, ctx.next_functions[1][0])
        if indices is None:
            return None, scatter(gradient, tokens, size, padding, by_frequency), None, None, None
        # The frozen rows all become one more, which counts as padding.
        count, tokens = len(indices), tokens.long().contiguous()
        places = torch.searchsorted(indices, tokens).clamp_(max=count - 1)
        places.masked_fill_((indices[places] != tokens) | (tokens == padding), count)
        ctx.owner.add(weight, scatter(gradient, places, count + 1, count, by_frequency)[:count])
        return None, None, None, None, None
