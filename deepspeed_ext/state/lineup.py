"""Fills the inner optimizer's param groups as the script built them, for an optimizer that may depend on that.

Note [Frozen members]
    A group holds only what trains, unless the optimizer finds its parameters by position, in lists such as LoRA-FA's
    names. Such a group has a stand-in for each frozen member. A stand-in gathers its values only if the optimizer reads
    them, as LoRA-FA reads its frozen matrices A and never the base model. Whatever is written to it is discarded.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_map_only

from ..distributed.exchange import Exchange, Parcel
from ..errors import UnsupportedError
from ..selection import TensorInfo
from .cohort import Cohort, WholeCohort
from .cohort_store import CohortStore
from .placement import Placement
from .shard import Shard
from .tables import shares_of


class Listing(Protocol):
    """How the script has given the model's tensors to its optimizer."""

    groups: dict[TensorInfo, int]
    """Each tensor's param group, in the optimizer's order."""
    positional: dict[int, int]
    """The number of members of each group that has a list with an item for each."""
    given_names: dict[TensorInfo, str]
    """The names under which tensors were given, which torch keeps as ``param_names``."""


class _FrozenMember(torch.Tensor):
    """A frozen parameter that has a shape and no gradient, and fetches its values for any operation."""

    fetch: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(cls, shape: tuple[int, ...], like: torch.Tensor, fetch: Callable[[], torch.Tensor]) -> _FrozenMember:
        stand_in = cls._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        stand_in.fetch = fetch
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator is torch.ops.aten.detach.default:  # `.data` must return this class, and need not read
            return cls(args[0].shape, args[0], args[0].fetch)
        args, kwargs = tree_map_only(cls, lambda stand_in: stand_in.fetch(), (args, kwargs or {}))
        return operator(*args, **kwargs)


class Lineup:
    """Owns the stand-ins. See Note [Frozen members]."""

    def __init__(self, store: CohortStore, listing: Listing, shard_of: Callable[[TensorInfo], Shard]) -> None:
        self._store, self._listing, self._shard_of = store, listing, shard_of
        self._stand_ins: dict[Shard, _FrozenMember] = {}
        self._values: dict[Shard, torch.Tensor] = {}
        self._read: dict[Shard, None] = {}
        """The frozen members that the optimizer has read in its last call. They are gathered together for the next."""
        self._members: dict[int, list[TensorInfo]] = {}

    def begin(self) -> None:
        """Call it on every rank, before a call of the optimizer."""
        if self._store.rule.placement is not Placement.EVERY_RANK:
            return
        self._members = defaultdict(list)
        for tensor, group in self._listing.groups.items():
            self._members[group].append(tensor)
        for group, count in self._listing.positional.items():
            if len(self._members[group]) != count:
                raise UnsupportedError(
                    f"param group {group} has lists with an item for each of {count} parameters, and it has "
                    f"{len(self._members[group])} parameters now. Build the optimizer after the last change to them"
                )
        known = {self._shard_of(tensor) for group in self._listing.positional for tensor in self._members[group]}
        self._stand_ins = {shard: own for shard, own in self._stand_ins.items() if shard in known}
        expected, self._read = [shard for shard in self._read if shard in known], {}
        self._gather(expected)

    def end(self) -> None:
        self._values, self._members = {}, {}

    def arrange(self, group: dict[str, Any], index: int, cohorts: list[Cohort]) -> None:
        whole = {cohort.shard.info: cohort for cohort in cohorts if isinstance(cohort, WholeCohort)}
        members = self._members.get(index, whole) if whole else ()
        is_positional = index in self._members and index in self._listing.positional
        tensors = [tensor for tensor in members if is_positional or tensor in whole]
        params = [whole[tensor].key if tensor in whole else self._stand_in(tensor) for tensor in tensors]
        group["params"] = params or [cohort.key for cohort in cohorts]
        if "param_names" in group and whole:
            group["param_names"] = [self._listing.given_names.get(tensor, tensor.name) for tensor in tensors]

    def _stand_in(self, tensor: TensorInfo) -> _FrozenMember:
        if (shard := self._shard_of(tensor)) not in self._stand_ins:
            self._stand_ins[shard] = _FrozenMember(shard.shape, self._like(), partial(self._fetch, shard))
        return self._stand_ins[shard]

    def _fetch(self, shard: Shard) -> torch.Tensor:
        """Every rank makes the same step, and so comes here for the same tensors."""
        self._read[shard] = None
        if shard not in self._values:
            self._gather([shard])
        return self._values[shard]

    def _gather(self, shards: Collection[Shard]) -> None:
        if not shards:
            return
        partition = next(iter(shards)).partition
        parcels = [
            # A copy, since a rank that is alone gets the piece itself.
            Parcel(s.weights[: s.stop - s.start].clone(), shares_of(s.info.whole, partition.world_size).tolist(), None)
            for s in shards
        ]
        exchange = Exchange(parcels, partition, self._like())
        self._store.confirm()
        exchange.gather()
        self._values |= {shard: exchange.wholes[index].view(shard.shape) for index, shard in enumerate(shards)}

    def _like(self) -> torch.Tensor:
        return torch.empty(0, dtype=self._store.master_dtype, device=self._store.memory.device)
