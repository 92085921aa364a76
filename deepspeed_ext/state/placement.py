"""Decides where an optimizer's state lives, by how much of the model the optimizer must see at once.

Note [Placement]
    Masters and gradients are in flat shards under every placement, so switches, edits, rounding and saved weights are
    the same for all optimizers. If an optimizer needs whole tensors, a step brings each master and its gradient to the
    ranks that have the tensor's state, and takes the new master back. That sends a rank's share of them, whereas the
    reduction of gradients and the gathering of weights each send all that trains.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from enum import Enum, auto
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch.optim import Optimizer

from ..selection import TensorInfo


class Placement(Enum):
    ELEMENTS = auto()
    """Flat shards, which may be split and joined in any way."""
    BLOCKS = auto()
    """Flat shards, one for each tensor. The optimizer groups adjacent elements, so their state cannot be split."""
    OWNER = auto()
    """Each tensor whole, on one rank."""
    EVERY_RANK = auto()
    """All tensors whole, on every rank."""

    @property
    def is_whole(self) -> bool:
        return self in (Placement.OWNER, Placement.EVERY_RANK)


class Known(NamedTuple):
    """What is known about the optimizers whose ``step`` is that of one of these classes."""

    module: str
    """The classes are in this module, or below it."""
    classes: str
    placement: Placement
    is_simple: bool = True
    """All state is in ``state[param]``, and none in the param groups, so a step may be made in parts."""
    whole_if: str | None = None
    """Only the param groups that set this option need whole tensors. The others get a plain Adam."""


_KNOWN = [
    Known("torch.optim", "Adadelta Adagrad Adam AdamW Adamax ASGD NAdam RAdam RMSprop Rprop SGD", Placement.ELEMENTS),
    Known(
        "deepspeed.ops",
        "DeepSpeedCPUAdagrad DeepSpeedCPUAdam DeepSpeedCPULion FusedAdam FusedLion",
        Placement.ELEMENTS,
    ),
    Known("schedulefree", "AdamWScheduleFree RAdamScheduleFree SGDScheduleFree", Placement.ELEMENTS, is_simple=False),
    Known("apex.optimizers", "FusedAdagrad FusedAdam FusedSGD", Placement.ELEMENTS, is_simple=False),
    Known("bitsandbytes.optim", "Optimizer8bit", Placement.BLOCKS, is_simple=False),
    Known("torchao", "_AdamBase", Placement.BLOCKS, is_simple=False),
    Known("torch.optim", "Adafactor Muon", Placement.OWNER),
    Known("transformers.optimization", "Adafactor", Placement.OWNER),
    Known("deepspeed.ops", "FusedLamb", Placement.OWNER),
    Known("torch_optimizer", "Lamb", Placement.OWNER),
    Known("galore_torch.adamw", "AdamW", Placement.OWNER, whole_if="rank"),
    Known("apollo_torch.apollo", "AdamW", Placement.OWNER, whole_if="rank"),
    Known("galore_torch", "Adafactor", Placement.OWNER),
    Known("galore_torch", "AdamW8bit", Placement.OWNER, is_simple=False),
    Known("llamafactory", "Muon", Placement.OWNER),
    Known(
        "deepspeed.runtime.zero.muon",
        "MuonWithAuxAdam SingleDeviceMuonWithAuxAdam",
        Placement.OWNER,
        whole_if="use_muon",
    ),
    Known("deepspeed.runtime.zero.muon", "Muon SingleDeviceMuon", Placement.OWNER),
    Known("muon", "MuonWithAuxAdam SingleDeviceMuonWithAuxAdam", Placement.OWNER, whole_if="use_muon"),
    Known("muon", "Muon SingleDeviceMuon", Placement.OWNER),
]


def step_author(optimizer: Optimizer) -> str:
    """The class that defines ``step``. torch wraps it again on each subclass, and the wrapper keeps the name."""
    return type(optimizer).step.__qualname__.partition(".")[0]


def look_up(optimizer: Optimizer) -> Known | None:
    module, name = f"{type(optimizer).step.__module__}.", step_author(optimizer)
    return next((own for own in _KNOWN if module.startswith(f"{own.module}.") and name in own.classes.split()), None)


def placement_of(optimizer: Optimizer) -> Placement:
    """What the optimizer declares comes first. Its param groups may need less, which ``placement_in`` tells."""
    elementwise, per_tensor = (getattr(optimizer, name, None) for name in ("elementwise_update", "per_tensor_update"))
    if elementwise or per_tensor:
        return Placement.ELEMENTS if elementwise else Placement.OWNER
    if (known := look_up(optimizer)) is None or _has_further_algorithm(optimizer, known):
        return Placement.EVERY_RANK
    # In bitsandbytes, LAMB and LARS are options of the step that all its optimizers share.
    takes_norms = known.placement is Placement.BLOCKS and any(
        cls.__name__.startswith(("LAMB", "LARS")) for cls in type(optimizer).__mro__
    )
    placement = Placement.OWNER if takes_norms else known.placement
    is_denied = (per_tensor if placement is Placement.OWNER else elementwise) is not None
    return Placement.EVERY_RANK if is_denied else placement


def added_methods(optimizer: Optimizer) -> dict[str, FunctionType]:
    """The public methods that the optimizer's class adds to torch's, without their decorators."""
    names = (name for name in dir(type(optimizer)) if not name.startswith("_") and not hasattr(Optimizer, name))
    methods = {name: inspect.getattr_static(type(optimizer), name) for name in names}
    return {name: inspect.unwrap(method) for name, method in methods.items() if inspect.isfunction(method)}


def words_in(code: CodeType) -> set[str]:
    """The attribute names and the strings in a function, and in the comprehensions and functions inside it."""
    inner = (word for constant in code.co_consts if isinstance(constant, CodeType) for word in words_in(constant))
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str)), *inner}


def _has_further_algorithm(optimizer: Optimizer, known: Known) -> bool:
    """Whether a subclass has added a method that goes through the parameters, and so may need them whole."""
    added = (own for own in added_methods(optimizer).values() if not own.__module__.startswith(known.module))
    return any("params" in words_in(method.__code__) for method in added)


def suits_muon(tensor: TensorInfo) -> bool:
    """DeepSpeed tags the parameters that it has seen, and its rule serves for the others."""
    is_hidden = len(tensor.shape) > 1 and not any(word in tensor.name.lower() for word in ("embed", "lm_head"))
    return bool(getattr(tensor.param, "use_muon", is_hidden))


def placement_in(group: Mapping[str, Any], optimizer: Optimizer, placement: Placement) -> Placement:
    known = look_up(optimizer) if placement is Placement.OWNER else None
    return Placement.ELEMENTS if known and known.whole_if and not group.get(known.whole_if) else placement
