"""Counts collectives and their bytes as torch's dispatcher sees them, so alike for every library."""

from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

AGREEMENT = 24
"""The bytes of each all-reduce by which the package's ranks check on each other."""


class Collective(NamedTuple):
    name: str
    bytes: int
    """Of the whole tensor: what an all-gather gives, or what a reduction takes."""
    ranks: int
    dtype: torch.dtype | None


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
        """Without the ranks' checks on each other, and the step's norms, which alone are in double precision."""
        others = (collective for collective in self.collectives if collective.dtype != torch.float64)
        return [each.bytes for each in others if "reduce" in each.name and each.bytes != AGREEMENT]
