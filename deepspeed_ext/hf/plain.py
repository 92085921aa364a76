"""Makes transformers use its code paths for an unsharded model, which are the ones that work correctly."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import deepspeed as integration

from ..checkpoint.export.hugging_face import is_diffusers_model, is_peft_model
from ..compat import outside_init
from ..errors import DeepSpeedExtError


@contextmanager
def without_zero3() -> Iterator[None]:
    """Inside the block transformers neither shards nor communicates."""
    config, integration._hf_deepspeed_config_weak_ref = integration._hf_deepspeed_config_weak_ref, None
    try:
        with outside_init():
            yield
    finally:
        integration._hf_deepspeed_config_weak_ref = config


def transformers_model(module: nn.Module, diffusers_too: bool = False) -> Any:
    """Unwraps ``torch.compile`` and ``DistributedDataParallel`` to find the transformers or PEFT model."""
    if isinstance(module, PreTrainedModel) or is_peft_model(module) or (diffusers_too and is_diffusers_model(module)):
        return module
    if isinstance(module, torch._dynamo.OptimizedModule | nn.parallel.DistributedDataParallel):
        return transformers_model(next(module.children()), diffusers_too)
    raise DeepSpeedExtError(f"expected a transformers or PEFT model, or its engine, and got {type(module).__name__}")
