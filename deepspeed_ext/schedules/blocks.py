"""Resolves the keys that the schedules over blocks share: ``blocks``, ``always`` and ``fraction``."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from ..errors import ConfigError, name_some
from ..selection import Catalog, Selected, intersect, subtract, whole
from .config import BlocksConfig
from .layers import find_layers
from .new_parts import new_parts
from .schedule import resolve_part


class Subject(NamedTuple):
    """The model that a schedule is bound to. See ``bind``."""

    model: nn.Module
    catalog: Catalog
    baseline: Selected
    restrictions: Selected
    can_split: bool


def resolve_blocks(config: BlocksConfig, subject: Subject) -> list[tuple[str, Selected]]:
    """Returns each block with its label. Under "auto" the blocks are the layers."""
    if config.blocks == "auto":
        return _trainable_layers(subject.model, subject.catalog, subject.baseline)
    return [
        (
            block if isinstance(block, str) else f"block {i}",
            resolve_part(block, subject.catalog, f"schedule.blocks[{i}]"),
        )
        for i, block in enumerate(config.blocks)
    ]


def resolve_always(config: BlocksConfig, subject: Subject, rotating: Selected) -> Selected:
    """``rotating`` is all that the schedule chooses from."""
    model, catalog, baseline, restrictions, _ = subject
    if config.always == "auto":
        return subtract(baseline, rotating)
    if config.always is not None:
        return resolve_part(config.always or [], catalog, "schedule.always", may_be_empty=True)
    new = new_parts(model, catalog, rotating.keys(), config.blocks == "auto", restrictions)
    return catalog.ordered(subtract(intersect(new, baseline), rotating))


def elements_allowed(fraction: float, total: int) -> int:
    """A fraction that was computed as n / total must allow n elements, whichever way the product rounds."""
    budget = round(fraction * total)
    return budget - (budget / total > fraction)


def _trainable_layers(model: nn.Module, catalog: Catalog, baseline: Selected) -> list[tuple[str, Selected]]:
    layers = find_layers(model)
    if not layers:
        raise ConfigError("schedule.blocks is 'auto', and the model has no repeated layers; list the blocks")
    blocks = [(path, intersect(whole(catalog.match(path)), baseline)) for path in layers]
    if not any(selected for _, selected in blocks):
        raise ConfigError(
            f"schedule.blocks is 'auto', which covers only what requires a gradient, and nothing in "
            f"{name_some(layers)} does; thaw them first, or list the blocks"
        )
    return [(path, selected) for path, selected in blocks if selected]
