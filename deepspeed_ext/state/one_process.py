"""Makes an optimizer that shares out its work among the ranks, as the first Muon does, behave as in a job of one rank.

Such an optimizer keeps a tensor's state only on the rank that the tensor's position gives, which a switch or a resume
changes. We have already decided which ranks step which tensors.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from torch.optim import Optimizer

_ALONE = SimpleNamespace(
    get_rank=lambda: 0, get_world_size=lambda: 1, all_gather=lambda outputs, tensor: outputs[0].copy_(tensor)
)


@contextmanager
def as_one_process(optimizer: Optimizer) -> Iterator[None]:
    """Goes around a call of ``step``. It changes only the name ``dist`` in the module that defines that method."""
    step = inspect.unwrap(type(optimizer).step)
    if not {"dist", *vars(_ALONE)} <= set(step.__code__.co_names):
        yield
        return
    real, groups = step.__globals__["dist"], list(optimizer.param_groups)
    step.__globals__["dist"] = _ALONE
    optimizer.param_groups[:] = [group for group in groups if group["params"]]  # it pads each with its last tensor
    try:
        yield
    finally:
        step.__globals__["dist"], optimizer.param_groups[:] = real, groups
