"""Finds the parts of a model that cannot be taken as pretrained, which are the default of ``always``.

The answer depends on the model's structure and not on how its weights were loaded, so ``plan``, a run and its resume
agree. Whatever is not recognised as a part of the backbone counts as new: to train a pretrained pooler costs a little
memory, and to leave a new head random costs the run.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from ..compat import full_shape
from ..selection import Catalog, Selected, TensorInfo, unite, whole
from ..selection.matrices import CONVOLUTIONS
from .added_rows import added_rows
from .layers import find_layers

_EMBEDDING = re.compile(r"(?:^|_)(?:embed|embeddings?|emb|token)$|^embed_(?:tokens|positions|in)$")
_EMBEDS_INPUT = re.compile(r"patch|input")
_NOT_OF_LABELS = re.compile(r"token|word|type|segment|pos")


def new_parts(
    model: nn.Module, catalog: Catalog, in_blocks: Container[TensorInfo], every_layer: bool, restrictions: Selected
) -> Selected:
    """Returns the heads, poolers, projectors and adapters that no block has, and the rows that a resize has added.

    ``every_layer`` says that the blocks are meant to cover all layers. ``restrictions`` are the rows that are singled
    out on the model now.
    """
    layers = find_layers(model)
    in_layers = _inside(model.get_submodule(_stack_member(model, path)) for path in layers)
    holders = {model.get_submodule(prefix) for path in layers for prefix in _prefixes(path)}
    backbones = list(_transformers_models(model)) or [model]
    tables = {param: backbone for backbone in backbones for param in _inside(_tables(backbone, holders))}
    trunk = {param for backbone in backbones for param in _trunk(backbone, holders, in_layers)}
    adapters = _inside(_adapters(model))
    of_labels = _inside(table for backbone in backbones for table in _label_tables(backbone))
    pretrained = (in_layers | trunk | tables.keys()) - of_labels - (adapters if every_layer else adapters - in_layers)
    new = whole(tensor for tensor in catalog if tensor.param not in pretrained and tensor not in in_blocks)
    owners = {tensor: tables[tensor.param] for tensor in catalog if tensor.param in tables}
    # A resumed script may load a model that was saved after the resize. Only the checkpoint's selection then tells
    # which rows are new.
    last_rows = {
        tensor: part
        for tensor, part in restrictions.items()
        if tensor in owners and tensor.shape and not part.dim and part.intervals() == [(part.first, tensor.shape[0])]
    }
    return unite(unite(new, last_rows), added_rows(model, catalog, owners))


def _inside(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    return {param for module in modules for param in module.parameters()}


def _prefixes(path: str) -> list[str]:
    """The paths of the modules around this one, from the root inwards."""
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))]


def _stack_member(model: nn.Module, layer: str) -> str:
    """The layer, or in a hierarchical model the stage around it, which also holds a downsampling."""
    stages = (path for path in _prefixes(layer) if type(model.get_submodule(path)).__name__.endswith("Stage"))
    return next(stages, layer)


def _transformers_models(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones. Whatever a script has put around them is its own, even an embedding or a norm."""
    if any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__):
        yield module
    else:
        for child in module.children():
            yield from _transformers_models(child)


def _tables(backbone: Any, holders: set[nn.Module]) -> Iterator[nn.Module]:
    """The embedding tables and the vocabulary head."""
    embeddings = [module for module in backbone.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    yield from embeddings
    if hasattr(type(backbone), "get_output_embeddings"):
        with suppress(NotImplementedError):
            if isinstance(head := backbone.get_output_embeddings(), nn.Module):
                # A masked language model's head has a transform in front of its last matrix.
                around = (module for module in backbone.modules() if module not in holders and module is not backbone)
                yield next((module for module in around if head in module.modules()), head)
    elif embeddings:
        # A plain model's vocabulary is its first table or its largest. Another may have a row for each of two classes.
        shapes = [full_shape(table.weight) for table in embeddings]
        for module in backbone.modules():
            if isinstance(module, nn.Linear):
                shape = full_shape(module.weight)
                is_tied = any(module.weight is table.weight for table in embeddings)
                if is_tied or (shape in (shapes[0], max(shapes)) and shape[0] != shape[1]):
                    yield module


def _label_tables(backbone: nn.Module) -> Iterator[nn.Module]:
    """The tables with a row for each label, and perhaps one for "no object"."""
    labels = getattr(vars(backbone).get("config"), "num_labels", None)
    if not isinstance(labels, int):
        return
    for path, module in backbone.named_modules():
        # Others have that size by chance, as BERT's two token types do beside two labels.
        by_chance = _NOT_OF_LABELS.search(path.rpartition(".")[2])
        if isinstance(module, nn.Embedding) and not by_chance and full_shape(module.weight)[0] - labels in (0, 1):
            yield module


def _trunk(backbone: nn.Module, holders: set[nn.Module], in_layers: set[nn.Parameter]) -> Iterator[nn.Parameter]:
    """What stands beside the layers and belongs with them: whatever embeds the input, and the norms."""
    for holder in backbone.modules():
        if holder not in holders and holder is not backbone:
            continue
        for name, param in holder.named_parameters(recurse=False):
            if _EMBEDDING.search(name) or not full_shape(param):  # a class token, a table of positions or a scale
                yield param
        before_layers = True
        for name, child in holder.named_children():
            before_layers &= in_layers.isdisjoint(child.parameters())
            if child in holders:
                continue
            kind = type(child).__name__
            # Detectors call their heads class_embed and bbox_embed.
            by_name = _EMBEDDING.search(name) and (_EMBEDS_INPUT.search(name) or not _is_dense(child))
            embeds = by_name or kind.endswith(("Embed", "Embedding", "Embeddings"))
            if embeds or "Norm" in kind or (before_layers and holder in holders and isinstance(child, CONVOLUTIONS)):
                yield from child.parameters()


def _is_dense(module: nn.Module) -> bool:
    """Whether the module is a Linear, an MLP or a list of them."""
    owners = (part for part in module.modules() if list(part.parameters(recurse=False)))
    return all(isinstance(part, nn.Linear) or "Norm" in type(part).__name__ for part in owners)


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """What PEFT has added, including its trainable copies of ``modules_to_save``."""
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if name in module._modules and (child := module._modules[name]) is not None:
                yield child
