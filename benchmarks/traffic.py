"""Counts collectives and their bytes as torch's dispatcher sees them, so alike for every library."""

from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Collective(NamedTuple):
    name: str
    bytes: int
    """Of the whole tensor: what an all-gather gives, or what a reduction takes."""
    ranks: int
    dtype: torch.dtype | None

    @property
    def is_bookkeeping(self) -> bool:
        """Whether it is a vote, a count or the step's norms. Gradients and weights never travel in these dtypes."""
        return "allreduce" in self.name and self.dtype in (torch.int32, torch.int64, torch.float64)


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.collectives: list[Collective] = []

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "c10d":
            sizes = [sum(leaf.nbytes for leaf in tree_leaves(arg) if torch.is_tensor(leaf)) for arg in args]
            group = next(torch.distributed.ProcessGroup.unbox(a) for a in args if isinstance(a, torch.ScriptObject))
            dtype = next((leaf.dtype for leaf in tree_leaves(args) if torch.is_tensor(leaf)), None)
            self.collectives.append(Collective(operator.name(), max(sizes), group.size(), dtype))
        return operator(*args, **kwargs or {})

    @property
    def gathers(self) -> list[int]:
        return [collective.bytes for collective in self.collectives if "allgather" in collective.name]

    @property
    def reductions(self) -> list[int]:
        return [collective.bytes for collective in self.collectives if "reduce" in collective.name]

    @property
    def gradient_reductions(self) -> list[int]:
        return [each.bytes for each in self.collectives if "reduce" in each.name and not each.is_bookkeeping]

    @property
    def bookkeeping(self) -> list[int]:
        return [each.bytes for each in self.collectives if each.is_bookkeeping]

    @property
    def payloads(self) -> list[int]:
        """Everything but the bookkeeping."""
        return [each.bytes for each in self.collectives if not each.is_bookkeeping]
