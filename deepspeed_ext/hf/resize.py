"""``resize_token_embeddings`` for ZeRO-3.

Note [Resizing a replica]
    A model's own method knows which tensors, buffers and config entries follow the vocabulary, and how new rows start.
    So it runs twice on a replica: on the meta device, to learn which parameters change, and then with those gathered.
    Only then are the differences copied into the model, so the model is unchanged if either pass fails.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from ..api.engine_lookup import look_up
from ..checkpoint.export.hugging_face import is_peft_model
from ..compat import full_shape
from ..errors import ConfigError, UnsupportedError
from ..unsharded.model_access import gather
from ..unsharded.replica import replica
from ..unsharded.resize import check_resize, resize
from .plain import transformers_model, without_zero3

_LAYER_SIZES = ("num_embeddings", "padding_idx", "in_features", "out_features")


def resize_token_embeddings(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
) -> nn.Module:
    """``model.resize_token_embeddings(...)`` for a sharded model, before or after ``deepspeed.initialize``.

    ``model`` is a transformers or PEFT model, or its engine. Call it on every rank, between optimizer steps. New rows
    get rank 0's values. Parameters change in place: ties and flags stay, old rows keep their optimizer state, and new
    rows train, with fresh state, if their whole tensor did. If it raises, nothing has changed.

    Returns the input embeddings.
    """
    access = look_up(model).access()
    access.follow_model()

    def run(values: Mapping[nn.Parameter, torch.Tensor]) -> Any:
        twin = replica(base, lambda param: values[param] if param in values else _on_meta(param))
        _keep_ties(twin, base)
        if not values:
            _skip_statistics(twin)
        # Pass only the options that differ from the defaults, because some models accept nothing but the size.
        options: dict[str, Any] = {} if mean_resizing else {"mean_resizing": False}
        if pad_to_multiple_of is not None:
            options["pad_to_multiple_of"] = _count(pad_to_multiple_of)
        with without_zero3():
            twin.resize_token_embeddings(_count(new_num_tokens), **options)
        return twin

    with access.vote("resize_token_embeddings") as vote:
        base = transformers_model(access.module)
        base = base.get_base_model() if is_peft_model(base) else base
        _check_embeddings(base)
        shapes = {param: tensor.shape for param, tensor in _resized(base, run({})).items()}
        check_resize(access, shapes)
        vote.must_match = {name: f"resize to {list(shapes[p])}" for name, p in base.named_parameters() if p in shapes}
        vote.must_match["mean_resizing"] = str(bool(mean_resizing))

    values = {param: gather(param) for param in shapes}
    # This runs on every rank, so that random generators that were in step stay in step.
    with access.vote("resize_token_embeddings"):
        twin = run(values)
    values.clear()
    resize(access, _resized(base, twin))
    for path, module in base.named_modules():
        other = twin.get_submodule(path)
        _copy_sizes(other, module)
        for key, buffer in module.named_buffers(recurse=False):
            if (new := other.get_buffer(key)).shape != buffer.shape:
                module._buffers[key] = access.from_first_rank(new).to(buffer)
    return base.get_input_embeddings()


def _count(value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ConfigError(f"new_num_tokens and pad_to_multiple_of are positive integers or None, and not {value!r}")
    return int(value)


def _check_embeddings(model: Any) -> None:
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if hasattr(type(layer), "adapter_layer_names"):
            raise UnsupportedError(
                "PEFT has wrapped the embeddings or the head, and its own tensors would keep their size; resize before "
                "adding the adapter"
            )


def _on_meta(param: nn.Parameter) -> torch.Tensor:
    return param.new_empty(full_shape(param), device="meta")


def _keep_ties(twin: Any, model: Any) -> None:
    """Keeps only the ties that the model really has.

    A resize ends by tying what the config says is tied, which would discard a checkpoint's own head.
    """
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    find = model.get_parameter_or_buffer
    held = {target: source for target, source in ties.items() if find(target) is find(source)}
    twin.get_expanded_tied_weights_keys = lambda *_, **__: dict(held)


def _skip_statistics(twin: nn.Module) -> None:
    """Disables mean initialization. Meta tensors have no mean, and some models ignore ``mean_resizing``."""
    for module in twin.modules():
        for step in ("embeddings_weights", "lm_head_weights", "lm_head_bias"):
            vars(module)[f"_init_added_{step}_with_mean"] = lambda *_, **__: None


def _resized(model: nn.Module, twin: nn.Module) -> dict[nn.Parameter, torch.Tensor]:
    """Maps each parameter whose shape differs in the replica to the replica's tensor."""
    found: dict[nn.Parameter, torch.Tensor] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        new = twin.get_parameter(name).detach()
        if found.setdefault(param, new).shape != new.shape:
            raise UnsupportedError(f"{name} is tied to a parameter that the model would resize differently")
    return {param: new.to(param.dtype) for param, new in found.items() if new.shape != full_shape(param)}


def _copy_sizes(source: object, target: object) -> None:
    """Copies ``num_embeddings``, ``padding_idx``, ``vocab_size`` and the like, in modules and their configs."""
    own = vars(target)
    for key, value in vars(source).items():
        # The replica may have a new layer here, whose other integers, such as ZeRO's id, must not be copied.
        if isinstance(source, nn.Embedding | nn.Linear) and key not in _LAYER_SIZES:
            continue
        if isinstance(value, PreTrainedConfig) and key in own:
            _copy_sizes(value, own[key])
        elif (type(value) is int or (value is None and type(own.get(key)) is int)) and own.get(key) != value:
            setattr(target, key, value)
