"""Finds the repeated layers of a model, for ``blocks: "auto"``."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from ..selection.catalog import has_parameters


def find_layers(model: nn.Module) -> list[str]:
    """Returns the paths of the outermost stacks' layers in the model's order, an encoder's before its decoder's.

    Lists inside a layer, such as its experts, are not stacks. A model with no stack of composite modules, such as a
    plain MLP, is split into the members of its outermost containers.
    """
    return list(_layers("", model, composite=True)) or list(_layers("", model, composite=False))


def _layers(prefix: str, module: nn.Module, composite: bool) -> Iterator[str]:
    members = {prefix + name: child for name, child in module.named_children() if has_parameters(child)}
    is_stack = _is_stack(module, list(members.values()), composite)
    for path, member in members.items():
        # Hierarchical vision models group their layers into stages of one resolution.
        searched = not is_stack or type(member).__name__.endswith("Stage")
        inner = list(_layers(f"{path}.", member, composite)) if searched else []
        yield from inner or ([path] if is_stack else [])


def _is_stack(module: nn.Module, members: list[nn.Module], composite: bool) -> bool:
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return False
    if not composite:
        return len(members) > 1
    if not members or not all(any(map(has_parameters, member.children())) for member in members):
        return False
    # A list may mix kinds of layer, as hybrid models do. A Sequential of different parts is a projector or a head.
    alike = len({type(member) for member in members}) == 1 and not hasattr(members[0], "base_layer")
    return isinstance(module, nn.ModuleList) or (alike and len(members) == len(module))
