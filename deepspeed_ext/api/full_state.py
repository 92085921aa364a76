"""The public functions that count, read and write a sharded module as if it were whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from ..model.restrictions import RecordedSelection
from ..selection import whole
from ..unsharded.state_dict import read_state_dict, write_state_dict
from .engine_lookup import look_up


def num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """Count the whole model's parameters, a tied tensor once. It does not communicate.

    With ``only_trainable``, a tensor of which some rows or columns were selected counts with those.
    """
    module = look_up(model).module
    recorded = RecordedSelection(module)
    counted = recorded.read(check_sizes=False) if only_trainable else whole(recorded.catalog)
    embeddings = {f"{path}.weight" for path, child in module.named_modules() if isinstance(child, nn.Embedding)}
    return sum(part.numel for tensor, part in counted.items() if not (exclude_embeddings and tensor.name in embeddings))


def full_state_dict(module: Any, rank0_only: bool = False) -> dict[str, Any]:
    """The ``state_dict()`` that the module would have unsharded, as copies in host memory. Tied entries are one tensor.

    ``module`` is an engine, a model or a part of one. Call it on every rank. With ``rank0_only`` the other ranks get
    an empty dict, which saves a node from holding the model once for each of its ranks.
    """
    return read_state_dict(look_up(module).access(), rank0_only)


def load_full_state_dict(module: Any, state_dict: Mapping[str, Any], strict: bool = True) -> _IncompatibleKeys:
    """``module.load_state_dict(state_dict, strict)`` for a sharded module, with the same result and the same errors.

    ``module`` is an engine, a model or a part of one, before or after ``deepspeed.initialize``. Call it on every rank,
    between optimizer steps, with the same keys and shapes; rank 0's values are loaded. Master weights take the new
    values at their full precision, and moments stay. If it raises, no parameter or buffer has changed.
    """
    return write_state_dict(look_up(module).access(), state_dict, strict)
