"""Builds a checkpoint's model again from its config, on the meta device, to ask its library about it."""

from __future__ import annotations

import copy
import importlib
from typing import Any

import torch

from ..format.schema import HuggingFace


def build_config(model: HuggingFace) -> Any:
    """Returns a transformers model's config. For a model with code of its own, that is a plain holder of the values."""
    import transformers

    kind, known = str(model.config.get("model_type")), transformers.CONFIG_MAPPING
    config_class = known[kind] if kind in known else transformers.PreTrainedConfig  # noqa: SIM401 (it is lazy)
    return config_class.from_dict(copy.deepcopy(model.config))


def build_skeleton(model: HuggingFace) -> Any | None:
    """Returns the model without its adapters, or None if its class is not one of its library's."""
    is_diffusers = model.library == "diffusers"
    name = model.config.get("_class_name") if is_diffusers else (model.config.get("architectures") or [None])[0]
    library = importlib.import_module(model.library)
    model_class: Any = getattr(library, str(name), None)
    base_class = library.ModelMixin if is_diffusers else library.PreTrainedModel
    is_known = isinstance(model_class, type) and issubclass(model_class, base_class)
    if not is_known or model.config.get("auto_map"):
        return None
    with torch.device("meta"):
        return model_class.from_config(model.config) if is_diffusers else model_class(build_config(model))
