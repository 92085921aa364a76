"""Train any part of a model under DeepSpeed ZeRO-3, and change that part at any step.

Importing the package teaches DeepSpeed the ``zero_optimization.deepspeed_ext`` block. The public API is the names
listed here and those of ``deepspeed_ext.hf`` and ``deepspeed_ext.checkpoint``; every other module is internal.
"""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from . import zero3 as _zero3  # noqa: F401  # first, since it imports DeepSpeed quietly
from .api.summary import Summary, TensorSummary, summary
from .api.trainable import reset_optimizer_state, set_schedule, set_trainable
from .errors import (
    CheckpointError,
    ConfigError,
    DeepSpeedExtError,
    DeepSpeedExtWarning,
    RankMismatchError,
    SelectionError,
    SwitchError,
    UnsupportedError,
)
from .patches.deepspeed_engine import install as _install
from .selection import full_shape
from .switching.plan import Change
from .unsharded.state_dict import full_state_dict, load_full_state_dict, num_parameters
from .zero3.optimizer import DynamicStage3Optimizer

__all__ = [
    "Change",
    "CheckpointError",
    "ConfigError",
    "DeepSpeedExtError",
    "DeepSpeedExtWarning",
    "DynamicStage3Optimizer",
    "RankMismatchError",
    "SelectionError",
    "Summary",
    "SwitchError",
    "TensorSummary",
    "UnsupportedError",
    "full_shape",
    "full_state_dict",
    "load_full_state_dict",
    "num_parameters",
    "reset_optimizer_state",
    "set_schedule",
    "set_trainable",
    "summary",
]

_install()


def __getattr__(name: str) -> _ModuleType:
    # On first use, because only `hf` needs transformers.
    if name in ("checkpoint", "hf"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
