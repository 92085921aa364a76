"""Makes transformers use its code paths for an unsharded model, which are the ones that work correctly."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations import deepspeed as integration

from ..checkpoint.hugging_face import is_diffusers_model
from ..compat import outside_init
from ..errors import DeepSpeedExtError

_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


@contextmanager
def without_zero3() -> Iterator[None]:
    """Inside the block transformers neither shards nor communicates."""
    config, integration._hf_deepspeed_config_weak_ref = integration._hf_deepspeed_config_weak_ref, None
    try:
        with outside_init():
            yield
    finally:
        integration._hf_deepspeed_config_weak_ref = config


def is_peft_model(model: nn.Module) -> bool:
    # Looked up on the class, since wrappers forward unknown attributes to what they wrap.
    return hasattr(type(model), "get_base_model")


def transformers_model(module: nn.Module, diffusers_too: bool = False) -> Any:
    """Unwraps ``torch.compile`` and ``DistributedDataParallel`` to find the transformers or PEFT model."""
    if isinstance(module, PreTrainedModel) or is_peft_model(module) or (diffusers_too and is_diffusers_model(module)):
        return module
    if isinstance(module, torch._dynamo.OptimizedModule | nn.parallel.DistributedDataParallel):
        return transformers_model(next(module.children()), diffusers_too)
    raise DeepSpeedExtError(f"expected a transformers or PEFT model, or its engine, and got {type(module).__name__}")


def replica(model: nn.Module, values_of: Callable[[nn.Parameter], torch.Tensor]) -> Any:
    """Copies the model's modules and ties around other parameters. The copy has its own configs and no forward hooks.

    ``deepcopy`` would follow the hooks to the engine and copy that too.
    """
    modules: dict[nn.Module, Any] = {module: object.__new__(type(module)) for module in model.modules()}
    params = {param: nn.Parameter(values_of(param), param.requires_grad) for param in model.parameters()}
    configs: dict[int, Any] = {}
    for module, twin in modules.items():
        for key, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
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
