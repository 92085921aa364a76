"""What the older releases of DeepSpeed, transformers and PEFT lack, or get wrong without the package."""

from importlib.metadata import version

import pytest
from packaging.version import Version

from deepspeed_ext.compat import is_before


def needs_deepspeed(release, reason):
    return pytest.mark.skipif(is_before(release), reason=f"before DeepSpeed {release}, {reason}")


NEEDS_COALESCING = needs_deepspeed("0.19.1", "there is no coalesce_grad_reduction")
NEEDS_FP32_MODULES = needs_deepspeed("0.20.2", "no parameter is kept in fp32")
NEEDS_TINY_HPZ = needs_deepspeed("0.19.5", "hpZ fails on a parameter with fewer elements than ranks")
NEEDS_ADAPTERS_IN_TRANSFORMERS = pytest.mark.skipif(
    Version(version("peft")) < Version("0.19"), reason="transformers cannot load or add an adapter with this PEFT"
)


def checkpointing():
    """What transformers calls it."""
    from transformers import PreTrainedModel

    is_renamed = hasattr(PreTrainedModel, "activation_checkpointing_enable")
    return "activation_checkpointing" if is_renamed else "gradient_checkpointing"
