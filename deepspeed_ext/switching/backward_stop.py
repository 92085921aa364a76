"""Let backward stop at the lowest trainable layer of a transformers model, also under gradient checkpointing.

A reentrant checkpoint gives its layer no gradient unless an input requires one. Transformers ensures that with a hook
on the embeddings, which drags backward through every frozen layer. We take that hook off, and do the same at the input
of just the layers that need it. Nothing is detached, so whatever trains below a layer still gets its gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .requires_grad import with_gradient_input

_EMBEDDING_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad")  # transformers', and PEFT's
_CHECKPOINT = "_gradient_checkpointing_func"


class BackwardStop:
    """Owns our wrappers of the layers' checkpoints, and the embedding hooks that it has taken off and will put back."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._layers: set[nn.Module] = set()
        self._taken_off: dict[nn.Module, tuple[int, Callable, list[nn.Module]]] = {}

    def update(self, modules: Iterable[nn.Module]) -> None:
        """Call it before each forward, since checkpointing can be turned on at any time."""
        for embedding, (_, _, layers) in list(self._taken_off.items()):
            if not any(layer.gradient_checkpointing for layer in layers):
                self._put_back(embedding)
        for module in modules:
            checkpoint = vars(module).get(_CHECKPOINT)
            if checkpoint and (isinstance(checkpoint, _Checkpoint) or _is_layer(module)):
                self._layers.add(module)
                if not isinstance(checkpoint, _Checkpoint):
                    vars(module)[_CHECKPOINT] = _Checkpoint(module, checkpoint)
            self._take_off_embedding_hooks(module)

    def restore(self) -> None:
        for layer in self._layers:
            if isinstance(checkpoint := vars(layer).get(_CHECKPOINT), _Checkpoint):
                vars(layer)[_CHECKPOINT] = checkpoint.original
        self._layers.clear()
        for embedding in list(self._taken_off):
            self._put_back(embedding)

    def _take_off_embedding_hooks(self, module: nn.Module) -> None:
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", None) in _EMBEDDING_HOOKS:
                layers = self._layers_fed_by(module)
                # Checkpointing of any other kind, by the model's own code or by a wrapper, still depends on the hook.
                if any(layer.gradient_checkpointing for layer in layers):
                    self._taken_off[module] = (key, module._forward_hooks.pop(key), layers)

    def _put_back(self, embedding: nn.Module) -> None:
        key, hook, _ = self._taken_off.pop(embedding)
        embedding._forward_hooks[key] = hook  # under its old key, so that its owner's handle still works

    def _layers_fed_by(self, embedding: nn.Module) -> list[nn.Module]:
        owners = [m for m in self._model.modules() if hasattr(type(m), "get_input_embeddings")]
        innermost = next((m for m in reversed(owners) if any(part is embedding for part in m.modules())), None)
        return [] if innermost is None else list(filter(_is_layer, innermost.modules()))


def _is_layer(module: nn.Module) -> bool:
    return any(cls.__name__ == "GradientCheckpointingLayer" for cls in type(module).__mro__)


class _Checkpoint:
    """A forward hook would not do, since some releases of transformers run a layer's hooks inside its checkpoint."""

    def __init__(self, layer: nn.Module, original: Callable) -> None:
        self._layer, self.original = layer, original

    def __call__(self, forward: Callable, *args: Any, **options: Any) -> Any:
        if torch.is_grad_enabled() and not (args and getattr(args[0], "requires_grad", False)):
            # The checkpoint sees only positional arguments, so what comes by keyword is as hidden as the weights.
            by_keyword = filter(torch.is_tensor, tree_leaves(getattr(forward, "keywords", {})))
            if any(tensor.requires_grad for tensor in (*self._layer.parameters(), *by_keyword)):
                args = with_gradient_input(args, {})[0]
        return self.original(forward, *args, **options)
