"""Making tensors require a gradient: parameters, and the inputs and outputs of a module before which nothing trains."""

from __future__ import annotations

from typing import Any

import torch


def set_flag(param: torch.Tensor, requires_grad: bool) -> None:
    if param.requires_grad == requires_grad:
        return
    with torch.inference_mode(False):
        if param.is_inference():  # ZeRO gathered or released it during an evaluation under inference_mode
            param.data = param.data.clone()
        param.requires_grad_(requires_grad)


class _Attach(torch.autograd.Function):
    """The identity, with a result that requires a gradient. It is no leaf, so the gradient is not stored."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, _anchor: torch.Tensor) -> torch.Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[None, None]:
        return None, None


def with_gradient_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """If no argument requires a gradient, let the first floating-point tensor do so. No graph is cut."""
    values = [*args, *kwargs.values()]
    floats = [index for index, value in enumerate(values) if torch.is_tensor(value) and value.is_floating_point()]
    if not floats or any(values[index].requires_grad for index in floats):
        return args, kwargs
    first = values[floats[0]]
    values[floats[0]] = _Attach.apply(first, first.new_empty(0).requires_grad_())
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))


def with_gradient_output(output: Any) -> Any:
    """Lets a module's output require a gradient. It may be a tensor, a tuple, or a dict such as ``ModelOutput``."""
    if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return output
    if torch.is_tensor(output):
        return with_gradient_input((output,), {})[0][0]
    if type(output) is tuple and output:
        return (with_gradient_output(output[0]), *output[1:])
    if isinstance(output, dict) and output:
        first = next(iter(output))
        output[first] = with_gradient_output(output[first])
    return output


def without_needless_gradient(value: Any) -> Any:
    """Undo either of the two functions above, for a tensor that comes straight from it."""
    is_ours = torch.is_tensor(value) and type(value.grad_fn).__name__ == f"{_Attach.__name__}Backward"
    return value.detach() if is_ours else value
