"""Notices when a forward reads a weight of a module that is not running, as a tied head may.

DeepSpeed notices that only if the weight is released. One that is being prefetched has no values yet, and an idle one
may have none by the time of the reader's backward.
"""

from __future__ import annotations

from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from torch import nn

from .... import compat


class WatchedParameters(ZeROOrderedDict):
    """A module's ``_parameters``. It has no state of its own, so a copy of the module does not refer to the engine."""

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        if not torch.compiler.is_compiling() and param is not None:
            gatherer = getattr(compat.optimizer_of_parameter(param), "_gatherer", None)
            if gatherer is not None:
                gatherer.on_read(param)
        return param


def watch_reads(model: nn.Module) -> None:
    for module in model.modules():
        if type(module._parameters) is ZeROOrderedDict:
            module._parameters.__class__ = WatchedParameters
