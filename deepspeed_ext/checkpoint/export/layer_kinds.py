"""Finds the weights whose change an adapter can express, because PEFT may wrap their modules."""

from __future__ import annotations

import dis
import functools
import inspect
from typing import cast

from torch import nn

from ...compat import own_parameter
from ...selection.matrices import class_forward, plain_input_dim
from ..format.schema import LayerKind

_METADATA = frozenset({"dtype", "device", "shape", "size"})


def layer_kinds(model: nn.Module) -> dict[nn.Parameter, LayerKind | None]:
    """A tied weight has the kind of its first module, or None if any of its modules cannot be wrapped."""
    kinds: dict[nn.Parameter, LayerKind | None] = {}
    for parent in model.modules():
        for name, module in parent._modules.items():
            if module is not None and (weight := own_parameter(module, "weight")) is not None:
                kind = None if name in _read_directly(cast(type, type(parent))) else _kind(module)
                kinds[weight] = kind and kinds.get(weight, kind)
    return kinds


def _kind(module: nn.Module) -> LayerKind | None:
    # PEFT knows the factor by which Gemma and BART scale their embeddings.
    if isinstance(module, nn.Embedding):
        return "embedding" if class_forward(module) is nn.Embedding.forward or hasattr(module, "embed_scale") else None
    dim = plain_input_dim(module)
    return None if dim is None else "linear" if dim else "transposed"


@functools.lru_cache(maxsize=1024)
def _read_directly(cls: type) -> frozenset[str]:
    """Names the children whose weights a class uses without calling them, which would bypass an adapter.

    ``nn.MultiheadAttention`` does so with its ``out_proj``, and Mamba with most of its projections.
    """
    names = set()
    for name, method in (entry for base in cls.__mro__ if base is not nn.Module for entry in vars(base).items()):
        if inspect.isfunction(method) and not name.startswith(("__", "_init", "init", "reset", "_reset")):
            words = [
                step.argval if step.opname == "LOAD_ATTR" else None for step in dis.Bytecode(inspect.unwrap(method))
            ]
            triples = zip(words, words[1:], [*words[2:], None], strict=False)
            names |= {child for child, key, use in triples if child and key == "weight" and use not in _METADATA}
    return frozenset(names)
