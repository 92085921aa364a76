"""Copies a sharded model with replacement parameters, so that one rank can run its code without communicating."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def replica(model: nn.Module, values_of: Callable[[nn.Parameter], torch.Tensor]) -> Any:
    """Copies the modules and ties, with parameters from ``values_of``, separate configs and no forward hooks.

    ``deepcopy`` would follow the forward hooks to the engine and copy that too.
    """
    modules: dict[nn.Module, Any] = {module: object.__new__(type(module)) for module in model.modules()}
    params = {param: nn.Parameter(values_of(param), param.requires_grad) for param in model.parameters()}
    configs: dict[int, Any] = {}
    for module, twin in modules.items():
        for key, value in vars(module).items():
            if hasattr(type(value), "get_text_config"):  # a config of transformers, which need not be installed
                value = copy.deepcopy(value, configs)
            elif type(value) in (dict, set, list):
                value = copy.copy(value)
            vars(twin)[key] = value
        vars(twin).update(
            {hooks: type(vars(module)[hooks])() for hooks in _FORWARD_HOOKS},
            _modules={key: None if child is None else modules[child] for key, child in module._modules.items()},
            _parameters={key: None if param is None else params[param] for key, param in module._parameters.items()},
            _buffers=dict(module._buffers),
        )
        for bound_to_original in ("forward", "_hf_hook"):
            vars(twin).pop(bound_to_original, None)
    return modules[model]
