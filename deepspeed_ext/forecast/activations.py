"""Measures the activations of a micro-batch by running it on the meta device, which has shapes and no values."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..backends.packed_backward import PackedBackward
from ..compat import rebound
from ..errors import DeepSpeedExtError
from ..messages import clip
from ..selection import Selected
from ..state.gradient_slots import is_packed


def activation_bytes(model: Any, selected: Selected, batch: int, length: int, checkpointing: bool) -> int:
    """Returns the most memory that a forward and a backward take, beside the weights and the finished gradients."""
    model, parts = _trainable_copy(model, selected)
    if checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False, "preserve_rng_state": False})
    # The routing has no values, so fused experts cannot have their packed backward. Its gradient is small.
    if fused := [param for param, part in parts.items() if is_packed(part) and param.dim() == 3]:
        model.enable_input_require_grads()
    for param in fused:
        del parts[param.requires_grad_(False)]
    for param in parts:
        param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
    packed = {param: part for param, part in parts.items() if is_packed(part)}
    PackedBackward(model, lambda *_: None, cast(Any, _NoWindow())).follow(packed)
    tokens = torch.zeros(batch, length, dtype=torch.int64, device="meta")
    try:
        with _as_on_gpu(), _LiveBytes(model) as live:
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            if loss.requires_grad:
                loss.backward()
    except Exception as error:
        raise DeepSpeedExtError(
            f"cannot work out the activations of {type(model).__name__} from --sequence-length, since it does not run "
            f"on tokens alone without weights ({clip(repr(error))}); give --activations instead"
        ) from error
    return live.peak


def _trainable_copy(model: nn.Module, selected: Selected) -> tuple[Any, dict[Any, Any]]:
    model = copy.deepcopy(model).to("meta").train().requires_grad_(False)
    for module in model.modules():
        if hasattr(module, "is_transposed") and hasattr(module, "config"):
            cast(Any, module).config._experts_implementation = "grouped_mm"
    by_name = dict(model.named_parameters())
    return model, {by_name[tensor.name].requires_grad_(): part for tensor, part in selected.items()}


class _NoWindow:
    @staticmethod
    def averaged(gradient: torch.Tensor) -> torch.Tensor:
        return gradient


@contextmanager
def _as_on_gpu() -> Iterator[None]:
    """Replaces the functions whose meta versions need other memory than their kernels, or refuse some dtypes.

    A ``TorchFunctionMode`` would turn the packed backward off, and would miss a checkpoint's recomputation.
    """
    with (
        # A fused kernel keeps no matrix of scores.
        rebound(nn.functional, "scaled_dot_product_attention", lambda q, k, v, *_, **__: _Attention.apply(q, k, v)),
        rebound(nn.functional, "grouped_mm", lambda inputs, weights, **_: inputs @ weights[0]),
    ):
        yield


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any) -> Any:
        heads, length = query.shape[1:3]
        output = query.new_empty(len(query), length, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> Any:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


class _LiveBytes(TorchDispatchMode):
    """Follows the bytes of the storages that operations have made, and that are still alive."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.peak = self._bytes = 0
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return True  # transformers asks whether the batch is plain, with no packed sequences
        result = operator(*args, **kwargs or {})
        for tensor in [result] if torch.is_tensor(result) else tree_leaves(result):
            if torch.is_tensor(tensor) and (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)
                self._add(size := storage.nbytes())
                weakref.finalize(storage, self._add, -size)
        return result

    def _add(self, size: int) -> None:
        self._bytes += size
        self.peak = max(self.peak, self._bytes)
