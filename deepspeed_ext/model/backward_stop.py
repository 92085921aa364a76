"""Let backward stop at the lowest trainable layer of a transformers model, also under gradient checkpointing.

A reentrant checkpoint gives its layer no gradient unless an input requires one. Transformers ensures that with a hook
on the embeddings, which drags backward through every frozen layer. We take that hook off, and do the same at the input
of just the layers that need it. Nothing is detached, so whatever trains below a layer still gets its gradient.

A fused loss, such as Liger's, differentiates the head only if the hidden states require a gradient. The hook ensured
that too, so we do the same at the output of the stack of layers, if anything outside those layers trains.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from .requires_grad import with_gradient_input, with_gradient_output, without_needless_gradient

_EMBEDDING_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad")  # transformers', and PEFT's
_CHECKPOINT = "_gradient_checkpointing_func"


class _TakenOff(NamedTuple):
    key: int
    hook: Callable
    layers: list[nn.Module]
    beside_layers: list[nn.Parameter]
    """The other parameters of the stack, which may include a head."""
    on_stack: RemovableHandle


class BackwardStop:
    """Owns our wrappers of the layers' checkpoints, and the embedding hooks that it has taken off and will put back."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules: Sequence[nn.Module] = ()
        self._outside_layers: list[nn.Parameter] = []
        self._layers: set[nn.Module] = set()
        self._taken_off: dict[nn.Module, _TakenOff] = {}

    def update(self, modules: Sequence[nn.Module]) -> None:
        """Call it before each forward, since checkpointing can be turned on at any time."""
        for embedding, taken in list(self._taken_off.items()):
            if not any(layer.gradient_checkpointing for layer in taken.layers):
                self._put_back(embedding)
        for module in modules:
            checkpoint = vars(module).get(_CHECKPOINT)
            if checkpoint and (isinstance(checkpoint, _Checkpoint) or _is_layer(module)):
                self._layers.add(module)
                if not isinstance(checkpoint, _Checkpoint):
                    vars(module)[_CHECKPOINT] = _Checkpoint(module, checkpoint)
            self._take_off_embedding_hooks(module)
        for taken in self._taken_off.values():
            if isinstance(checkpoint := vars(taken.layers[-1]).get(_CHECKPOINT), _Checkpoint):
                checkpoint.feeds = taken.beside_layers
        if self._taken_off and modules is not self._modules:
            inside = {param for layer in filter(_is_layer, modules) for param in layer.parameters()}
            self._outside_layers = [param for param in self._model.parameters() if param not in inside]
            self._modules = modules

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
                stack = self._stack_fed_by(module)
                layers = list(filter(_is_layer, stack.modules()))
                # Checkpointing of any other kind, by the model's own code or by a wrapper, still depends on the hook.
                if any(layer.gradient_checkpointing for layer in layers):
                    if module in self._taken_off:  # checkpointing has been enabled again
                        self._taken_off[module].on_stack.remove()
                    inside = {param for layer in layers for param in layer.parameters()}
                    beside = [param for param in stack.parameters() if param not in inside]
                    on_stack = stack.register_forward_hook(lambda *call: self._after_stack(*call))
                    self._taken_off[module] = _TakenOff(key, module._forward_hooks.pop(key), layers, beside, on_stack)

    def _put_back(self, embedding: nn.Module) -> None:
        taken = self._taken_off.pop(embedding)
        taken.on_stack.remove()
        embedding._forward_hooks[taken.key] = taken.hook  # under its old key, so that its owner's handle still works

    def _stack_fed_by(self, embedding: nn.Module) -> nn.Module:
        """The innermost model that has this embedding."""
        owners = [m for m in self._model.modules() if hasattr(type(m), "get_input_embeddings")]
        return next((m for m in reversed(owners) if any(part is embedding for part in m.modules())), embedding)

    @torch.compiler.disable
    def _after_stack(self, _stack: nn.Module, _inputs: Any, output: Any) -> Any:
        trains = any(param.requires_grad for param in self._outside_layers)
        return with_gradient_output(output) if trains else None


def _is_layer(module: nn.Module) -> bool:
    return any(cls.__name__ == "GradientCheckpointingLayer" for cls in type(module).__mro__)


class _Checkpoint:
    """A forward hook would not do, since some releases of transformers run a layer's hooks inside its checkpoint."""

    def __init__(self, layer: nn.Module, original: Callable) -> None:
        self._layer, self.original = layer, original
        self.feeds: Sequence[nn.Parameter] = ()
        """If any of these trains, the layer's output must require a gradient."""

    def __call__(self, forward: Callable, *args: Any, **options: Any) -> Any:
        args = tuple(map(without_needless_gradient, args))  # such as a frozen encoder's output
        if torch.is_grad_enabled() and not (args and getattr(args[0], "requires_grad", False)):
            # The checkpoint sees only positional arguments, so what comes by keyword is as hidden as the weights.
            by_keyword = filter(torch.is_tensor, tree_leaves(getattr(forward, "keywords", {})))
            if any(tensor.requires_grad for tensor in (*self._layer.parameters(), *by_keyword)):
                args = with_gradient_input(args, {})[0]
        output = self.original(forward, *args, **options)
        return with_gradient_output(output) if any(param.requires_grad for param in self.feeds) else output
