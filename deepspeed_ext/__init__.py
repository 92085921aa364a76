"""Train any part of a model under DeepSpeed's ZeRO, and change that part at any step.

Importing the package teaches DeepSpeed the ``zero_optimization.deepspeed_ext`` block. The public API is the names
listed here and those of its modules ``hf``, ``checkpoint`` and ``axolotl``; every other module is internal.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from . import logger as _logger  # noqa: F401
from .compat import full_shape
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
from .integrations.table import install as _install

if TYPE_CHECKING:
    from .api.full_state import full_state_dict, load_full_state_dict, num_parameters
    from .api.gradient_norms import gradient_norms
    from .api.summary import Summary, TensorSummary, summary
    from .api.trainable import reset_optimizer_state, set_schedule, set_trainable
    from .backends.replicated.optimizer import DynamicZeroOptimizer
    from .backends.sharded.optimizer import DynamicStage3Optimizer
    from .switching.plan import Change

__all__ = [
    "Change",
    "CheckpointError",
    "ConfigError",
    "DeepSpeedExtError",
    "DeepSpeedExtWarning",
    "DynamicStage3Optimizer",
    "DynamicZeroOptimizer",
    "RankMismatchError",
    "SelectionError",
    "Summary",
    "SwitchError",
    "TensorSummary",
    "UnsupportedError",
    "full_shape",
    "full_state_dict",
    "gradient_norms",
    "load_full_state_dict",
    "num_parameters",
    "reset_optimizer_state",
    "set_schedule",
    "set_trainable",
    "summary",
]

# These are imported on first use. Reading a checkpoint needs neither DeepSpeed nor transformers, and both are slow.
_SUBPACKAGES = ("checkpoint", "hf")
_MODULE_OF = {
    **dict.fromkeys(["full_state_dict", "load_full_state_dict", "num_parameters"], "api.full_state"),
    **dict.fromkeys(["Summary", "TensorSummary", "summary"], "api.summary"),
    **dict.fromkeys(["reset_optimizer_state", "set_schedule", "set_trainable"], "api.trainable"),
    "gradient_norms": "api.gradient_norms",
    "Change": "switching.plan",
    "DynamicStage3Optimizer": "backends.sharded.optimizer",
    "DynamicZeroOptimizer": "backends.replicated.optimizer",
}

_install()


def __getattr__(name: str) -> Any:
    if name == "hf" or name in _MODULE_OF:
        # On an unsupported release their own imports would fail inside DeepSpeed's code.
        _import_module(f"{__name__}.config.refusals").check_version()
    if name in _SUBPACKAGES:
        return _import_module(f"{__name__}.{name}")
    if name in _MODULE_OF:
        return getattr(_import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
