"""Builds a model's structure without its weights."""

from __future__ import annotations

import torch
import transformers

from ..errors import DeepSpeedExtError


def build_on_meta(name: str) -> torch.nn.Module:
    """Builds the model that a hub name, a folder or a config.json describes.

    Only the config is read, and no remote code is run.
    """
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise DeepSpeedExtError(f"cannot read the config of {name}: {error}") from None
    names = config.architectures or []
    model_class = getattr(transformers, names[0], None) if names else None
    if model_class is None:
        raise DeepSpeedExtError(
            f"the config of {name} must name a class of transformers under 'architectures', and it has {names}"
        )
    with torch.device("meta"):
        return model_class(config)
