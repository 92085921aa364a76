"""Which parameters are gathered together. See Note [Gathering]."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass

from deepspeed.utils import z3_leaf_module
from torch import nn

from .... import compat
from ....schedules.layers import find_layers
from ....selection.catalog import Catalog, has_parameters
from ....selection.experts import find_experts

Params = tuple[nn.Parameter, ...]


@dataclass(frozen=True, eq=False)
class Unit:
    """A module that is hooked, and what a call of it needs."""

    module: nn.Module
    number: int
    """Identifies the unit on every rank."""
    own: Params
    inside: Set[nn.Module]
    """The modules whose parameters are among ``own``, and which gather nothing while it runs."""
    borrowed: tuple[Mapping[int, nn.Parameter], ...]
    is_layer: bool

    def params(self) -> Params:
        """The unit's own parameters, and those of other modules that DeepSpeed has seen it use."""
        if not any(self.borrowed):
            return self.own
        return tuple(dict.fromkeys([*self.own, *(param for params in self.borrowed for param in params.values())]))


def mark_mixtures_as_leaves(model: nn.Module, catalog: Catalog) -> None:
    """Ranks route differently, so the module that calls a layer's experts must be gathered and reduced as one."""
    for layer in find_experts(catalog):
        compat.mark_leaf(model.get_submodule(layer.path.rpartition(".")[0]))


def find_units(
    model: nn.Module, limits: compat.GatherLimits, sharded: Set[nn.Parameter], persistent: Set[nn.Parameter]
) -> dict[nn.Module, Unit]:
    """The modules to hook, in the model's order. One inside a layer is a unit too, for when it is called directly."""
    # A layer must leave room to prefetch the next, or gathering it whole would cost the overlap with computation.
    largest = limits.live // 2 if limits.prefetch else limits.live

    def fits(layer: nn.Module) -> bool:
        sizes = (compat.full_shape(param).numel() for param in layer.parameters() if param not in persistent)
        return any(map(has_parameters, layer.children())) and sum(sizes) <= largest

    layers = set(filter(fits, map(model.get_submodule, find_layers(model))))
    units: dict[nn.Module, Unit] = {}

    def visit(module: nn.Module, in_layer: bool) -> None:
        if module in units or (in_layer and not has_parameters(module)):
            return
        is_leaf, in_layer = z3_leaf_module(module), in_layer or module in layers
        whole = is_leaf or in_layer
        modules = list(module.modules()) if whole else [module]
        borrowed = tuple(map(compat.borrowed_parameters, modules))
        own = tuple(param for param in module.parameters(recurse=whole) if param in sharded)
        units[module] = Unit(module, len(units), own, frozenset(modules[1:]), borrowed, module in layers)
        for child in () if is_leaf else module.children():
            visit(child, in_layer)

    visit(model, in_layer=False)
    return units
