"""Tracks the tensors that a fresh copy of the base model would not have, which no checkpoint may leave out.

The marks are stored on the modules, so they outlive an engine. Otherwise the next stage of training would mistake the
weights that this stage trained for the base model's.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Set
from contextlib import suppress
from typing import Any, cast

from torch import nn

from ..schedules.added_rows import added_rows
from ..selection import Catalog, Selected

_CREATED = "_deepspeed_ext_created"
_GROWN = "_deepspeed_ext_grown"
_TRAINED = "_deepspeed_ext_trained"
_HAS_BLOCK = "_deepspeed_ext_has_block"
_REWRITING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")


def mark_created(model: nn.Module, names: Iterable[str]) -> None:
    """Records that these tensors are not the base model's, so that no checkpoint leaves them out."""
    for marks, key in _owners(model, names):
        marks.setdefault(_CREATED, set()).add(key)
        marks.get(_GROWN, set()).discard(key)


def mark_resized(model: nn.Module, names: Collection[str]) -> None:
    """As ``mark_created``, and remembers which of these tensors still have the base model's rows."""
    rewritten = _rewritten(model)
    mark_created(model, names)
    _mark(model, set(names) - rewritten, _GROWN)


def mark_trained(model: nn.Module, names: Iterable[str]) -> None:
    """Records that training gave these tensors their values, so that no library can make them again."""
    _mark(model, names, _TRAINED)


def non_base_parts(model: nn.Module, catalog: Catalog) -> Selected:
    """What the marks say a fresh base model lacks. Of a tensor that has only been resized, that is its new rows."""
    marked, rewritten, added = _marked(model, _CREATED), _rewritten(model), added_rows(model, catalog, {})
    return added | {t: t.whole for t in catalog if not (rewritten if t in added else marked).isdisjoint(t.names)}


def presumed_parts(model: nn.Module, catalog: Catalog) -> Selected:
    """The parts behind ``made_by_libraries``. If a resize was recorded, only the table's new rows count."""
    added, tensors = added_rows(model, catalog, {}), map(catalog.tensors.__getitem__, made_by_libraries(model))
    # The start of an adapter may have rewritten the layer under it.
    return {t: added[t] if t in added and ".base_layer." not in t.name else t.whole for t in tensors}


def trained_names(model: nn.Module) -> set[str]:
    return _marked(model, _TRAINED)


def is_trained(model: nn.Module, name: str) -> bool:
    path, _, key = name.rpartition(".")
    with suppress(AttributeError):  # the module has been removed
        return key in vars(model.get_submodule(path)).get(_TRAINED, ())
    return False


def changed_names(model: nn.Module, non_base: Set[str] | None = None) -> set[str]:
    """Names the parameters that differ from the base model's, less those that PEFT's own save and load provide for.

    ``non_base`` is a live engine's own account, which leaves out weights that only rounding has changed.
    """
    created = _marked(model, _CREATED) if non_base is None else set(non_base)
    presumed = {model.get_parameter(name) for name in made_by_libraries(model)}
    params = dict(model.named_parameters(remove_duplicate=False))
    changed = {params[name] for name in created & params.keys()} - presumed
    changed.update(params[name] for name in trained_names(model) & params.keys())
    return {name for name, param in params.items() if param in changed}


def replace_marks(model: nn.Module, trained: Iterable[str]) -> None:
    """Makes ``changed_names`` of a model's copy give just these names."""
    for module in model.modules():
        vars(module).update({_CREATED: set(), _TRAINED: set()})
    mark_trained(model, trained)


def note_block(model: nn.Module, has_block: bool) -> None:
    """Records whether the model's job has our block. A later job without it does not undo what the first one did."""
    for module in model.modules():
        vars(module)[_HAS_BLOCK] = has_block or vars(module).get(_HAS_BLOCK, False)


def had_block(model: nn.Module) -> bool | None:
    """Returns None for a model that has not been part of any job."""
    return max((vars(module)[_HAS_BLOCK] for module in model.modules() if _HAS_BLOCK in vars(module)), default=None)


def made_by_libraries(model: nn.Module) -> set[str]:
    """Names the parameters that transformers or PEFT may have filled at random or rewritten after the base loaded."""
    changed: set[nn.Parameter] = set()
    for module in model.modules():
        # This is the frozen original of one of PEFT's modules_to_save, which is often a new head.
        if "modules_to_save" in module._modules and (original := module._modules.get("original_module")) is not None:
            changed.update(original.parameters())
        if any(rewrites_base(config.to_dict()) for config in vars(module).get("peft_config", {}).values()):
            changed.update(param for name, param in module.named_parameters() if "base_layer" in name.split("."))
    owner: Any = next((module for module in model.modules() if hasattr(type(module), "get_input_embeddings")), None)
    if owner is not None and _vocabulary_may_be_resized(getattr(owner, "config", None)):
        for find in (owner.get_input_embeddings, owner.get_output_embeddings):
            with suppress(NotImplementedError):  # a speech model has a vocabulary, and no table for its input
                if isinstance(table := find(), nn.Module):
                    changed.update(table.parameters())
    return {name for name, param in model.named_parameters() if param in changed}


def rewrites_base(adapter_config: dict[str, Any]) -> bool:
    """Tells whether creating this adapter moves a part of the base weights into it."""
    return str(adapter_config.get("init_lora_weights")).lower().startswith(_REWRITING_INITS)


def _rewritten(model: nn.Module) -> set[str]:
    """Names the tensors that have been changed by more than a resize."""
    return _marked(model, _CREATED) - _marked(model, _GROWN)


def _mark(model: nn.Module, names: Iterable[str], mark: str) -> None:
    for marks, key in _owners(model, names):
        marks.setdefault(mark, set()).add(key)


def _owners(model: nn.Module, names: Iterable[str]) -> Iterator[tuple[dict[str, Any], str]]:
    """The attributes of each tensor's module, and the tensor's name there."""
    for name in names:
        *path, key = name.split(".")
        module = model
        for step in path:
            module = cast(nn.Module, module._modules[step]) if step in module._modules else getattr(module, step)
        yield vars(module), key


def _marked(model: nn.Module, mark: str) -> set[str]:
    modules = model.named_modules()
    return {f"{path}.{key}" if path else key for path, module in modules for key in vars(module).get(mark, ())}


def _vocabulary_may_be_resized(config: Any) -> bool:
    if not getattr(config, "name_or_path", None):
        return False
    try:
        if not hasattr(config.get_text_config(), "vocab_size"):
            return False
        loaded = type(config).from_pretrained(config.name_or_path, local_files_only=True)
        return bool(loaded.get_text_config().vocab_size != config.get_text_config().vocab_size)
    except Exception:  # the files are gone, or came from a cache_dir, subfolder or revision that the config forgets
        return True
