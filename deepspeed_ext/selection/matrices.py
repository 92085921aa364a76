"""Knows along which dimension a layer's weight meets its input. transformers is not imported."""

from __future__ import annotations

from torch import nn

from ..compat import full_shape, own_parameter

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_OF_TRANSFORMERS = {"Conv1D.forward": 0, "FalconLinear.forward": 1}


def class_forward(module: nn.Module) -> object:
    """The ``forward`` that the module's class defines. A scripted module's class raises when asked for it."""
    return getattr(type(module), "forward", None)


def plain_input_dim(module: nn.Module) -> int | None:
    """1 for a class that computes what ``nn.Linear`` does, 0 for the ``Conv1D`` of transformers, and else None."""
    forward = class_forward(module)
    if forward is nn.Linear.forward:
        return 1
    is_theirs = getattr(forward, "__module__", "").startswith("transformers.")
    return _OF_TRANSFORMERS.get(getattr(forward, "__qualname__", "")) if is_theirs else None


def input_dim(module: nn.Module, key: str) -> int | None:
    """The dimension of the input features of a module's own parameter, or None if that is no matrix."""
    shape = full_shape(module.get_parameter(key))
    kinds = [cls.__name__ for cls in type(module).__mro__]
    if len(shape) < 2 or "bias" in key or any("Norm" in kind or "Embedding" in kind for kind in kinds):
        return None
    if isinstance(module, CONVOLUTIONS):
        return 1 if shape[1] > 1 else None  # a depthwise filter has one input
    if len(shape) == 2 and key.endswith("weight"):
        return 0 if "Conv1D" in kinds else 1
    if len(shape) == 3 and min(shape) > 1 and any("Expert" in kind for kind in kinds):
        return 1 if _has_inputs_first(module) else 2
    return None


def _has_inputs_first(experts: nn.Module) -> bool:
    """Most fused experts are stacks of ``nn.Linear`` weights. Those of gpt-oss and Llama 4 are transposed."""
    if hasattr(experts, "is_transposed"):
        return bool(experts.is_transposed)
    up, down = (own_parameter(experts, key) for key in ("gate_up_proj", "down_proj"))
    return up is not None and down is not None and full_shape(up)[2] == 2 * full_shape(down)[1]
