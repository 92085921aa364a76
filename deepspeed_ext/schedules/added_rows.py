"""The rows that a resize has added to a model's tensors. Nothing pretrained them, so schedules train them throughout.

The record is on the module that owns the tensor, where it survives wrappers, copies and a later engine.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from ..compat import full_shape
from ..selection import Catalog, Part, Selected, TensorInfo

_OLD_ROWS = "_deepspeed_ext_old_rows"


@contextmanager
def recording_added_rows(model: nn.Module) -> Iterator[None]:
    """Put it around a resize. Tensors are matched by name, since the resize may replace them and their modules."""
    before, recorded = _row_counts(model), _recorded(model)
    yield
    for name, count in _row_counts(model).items():
        if name in recorded or count != before.get(name, count):
            path, _, key = name.rpartition(".")
            own = vars(model.get_submodule(path))
            own[_OLD_ROWS] = own.get(_OLD_ROWS, {}) | {key: min(count, recorded.get(name, before.get(name, count)))}


def added_rows(model: nn.Module, catalog: Catalog, tables: Mapping[TensorInfo, nn.Module]) -> Selected:
    """``tables`` has the embeddings and vocabulary heads, each with the transformers model that it is in, if any."""
    recorded = _recorded(model)
    # The script may have resized before it imported this package.
    sizes = {} if recorded else {owner: _vocabulary_then_and_now(owner) for owner in set(tables.values())}
    added = {}
    for tensor in catalog:
        count = tensor.shape[0] if tensor.shape else 1
        then, now = sizes.get(tables[tensor], (0, 0)) if tensor in tables else (0, 0)
        old = min((recorded[known] for known in tensor.names if known in recorded), default=count)
        if part := Part.of_intervals(tensor.shape, [(then if now == count else old, count)]):
            added[tensor] = part
    return added


def _row_counts(model: nn.Module) -> dict[str, int]:
    shapes = {name: full_shape(param) for name, param in model.named_parameters(remove_duplicate=False)}
    return {name: shape[0] for name, shape in shapes.items() if shape}


def _recorded(model: nn.Module) -> dict[str, int]:
    """How many of its original rows each resized tensor still has."""
    return {
        f"{path}.{key}" if path else key: count
        for path, module in model.named_modules(remove_duplicate=False)
        for key, count in vars(module).get(_OLD_ROWS, {}).items()
    }


def _vocabulary_then_and_now(model: nn.Module) -> tuple[int, int]:
    """The size in the config file that the model was loaded from, and the present one. Zeros if either is unknown."""
    config = vars(model).get("config")
    if config is None or not getattr(config, "name_or_path", None):
        return 0, 0
    try:
        loaded, _ = type(config).get_config_dict(config.name_or_path, local_files_only=True)
        return int((loaded.get("text_config") or loaded)["vocab_size"]), int(config.get_text_config().vocab_size)
    except Exception:  # the files are gone, or the model has no vocabulary
        return 0, 0
