"""Train any part of a model under DeepSpeed ZeRO-3, and change that part at any step.

Importing the package teaches DeepSpeed the ``zero_optimization.deepspeed_ext`` block. The public API is the names
listed here and those of ``deepspeed_ext.hf`` and ``deepspeed_ext.checkpoint``; every other module is internal.
"""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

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
from .selection import full_shape
from .zero3.api import reset_optimizer_state, set_schedule, set_trainable
from .zero3.install import install as _install
from .zero3.optimizer import DynamicStage3Optimizer
from .zero3.plan import Change
from .zero3.summary import Summary, TensorSummary, summary
from .zero3.whole import full_state_dict, load_full_state_dict, num_parameters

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
