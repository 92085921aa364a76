"""The whole copies of sharded weights, and the check that no lasting copy is stale. See Note [Gathering].

Note [Kept copies are hidden]
    Between its uses a kept parameter looks released, and its copy is here. So ``GatheredParameters``, an adapter merge
    or a state dict behave the same at any budget, and only a write to the shard can make the copy stale.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

import torch
from torch import nn

from .... import compat
from ....distributed.collectives import highest, is_alone
from ....distributed.flags import Flag, any_of
from ....state.checksums import Checksums, Comparison
from ...buckets import Entry, capped
from ...weight_gather import Masters, WeightGather
from ..collective_log import CollectiveLog


class Copies:
    """The policy's ``WeightSupply``. It owns the kept copies, and checksums of the shards that copies came from.

    Three kinds of copy outlast a step: kept ones, those of persistent parameters, and hpZ's secondary shards.
    """

    def __init__(self, zero: compat.Stage3Optimizer, log: CollectiveLog) -> None:
        self.to_keep: frozenset[nn.Parameter] = frozenset()
        self._transport = compat.AllGather(zero)
        self._group = zero.dp_process_group
        self._is_alone = is_alone(self._group)
        self._log = log
        self._kept: dict[nn.Parameter, torch.Tensor] = {}
        self._versions: dict[nn.Parameter, int] = {}
        """The version counter of each kept parameter that is whole just now."""
        self._shards = Checksums[nn.Parameter]()
        self._persistent_copies = Checksums[nn.Parameter]()
        self._in_flight: list[nn.Parameter] = []
        self._prefetched_at = 0
        self._awaited: list[Sequence[nn.Parameter]] = []
        """The all-gathers that the unit which is about to run needs. They are older than what is ``_in_flight``."""
        self._ask: Callable[[nn.Parameter], torch.Tensor] | None = None
        self._asked: set[nn.Parameter] = set()
        self._bucket_size = capped(compat.reduce_bucket_size(zero))
        self.update_in_place(())

    def keep(self, params: Collection[nn.Parameter]) -> None:
        """Each parameter gets its copy when it is next gathered. Nothing may be held or idle."""
        for param in self._kept.keys() - set(params):
            self.forget(param)
        self.to_keep = frozenset(params)

    # Copies of which only a part trains

    def update_in_place(self, entries: Iterable[Entry]) -> None:
        """From now on a step keeps these copies, and gathers only the trained elements into them."""
        self.in_place = {entry.param: entry for entry in entries}
        self._update = WeightGather(self.in_place.values(), self._group, self._bucket_size, self._flat_copy)

    def prepare_update(self, masters: Masters) -> Callable[[], None]:
        """Call the result on every rank once the shards are updated. No copy may have been stale before that."""
        gather = self._update.prepare(masters)

        def update() -> None:
            gather()
            for param in self.in_place:
                compat.drop_secondary_shard(param)
            self._record([param for param in self.in_place if self._flat_copy(param) is not None])

        return update

    def _flat_copy(self, param: nn.Parameter) -> torch.Tensor | None:
        is_visible = compat.is_persistent(param) and not compat.is_released(param)
        whole = param.data if is_visible else self._kept.get(param)
        return None if whole is None else whole.view(-1)

    # For the policy

    @property
    def is_prefetching(self) -> bool:
        return bool(self._in_flight)

    def stays(self, param: nn.Parameter) -> bool:
        return param in self.to_keep or compat.is_persistent(param)

    def is_missing(self, param: nn.Parameter) -> bool:
        return param not in self._kept and compat.is_released(param)

    def prefetch(self, params: Sequence[nn.Parameter]) -> None:
        self._start(params)
        self._in_flight, self._prefetched_at = list(params), self._log.collectives

    def just_prefetched(self) -> Sequence[nn.Parameter]:
        """What is in flight, if no other collective has been started since."""
        return self._in_flight if self._prefetched_at == self._log.collectives else ()

    def finish_prefetch(self) -> None:
        self._await_prefetch()
        self.finish_request()

    def fetch(self, params: Sequence[nn.Parameter]) -> None:
        self.request(params)
        self.finish_request()

    def request(self, params: Sequence[nn.Parameter]) -> None:
        if any(map(compat.is_in_flight, params)):
            self._await_prefetch()
        missing = []
        for param in filter(compat.is_released, params):
            if param in self._kept:
                compat.set_gathered(param, self._kept[param])
                self._versions[param] = param._version
            elif self._ask:
                compat.set_gathered(param, self._ask(param))
                self._asked.add(param)
            else:
                missing.append(param)
        if missing:
            self._start(missing)
            self._awaited.append(missing)
        if self._is_alone:  # DeepSpeed then has the host wait for its whole stream, which must not hold a prefetch yet
            self.finish_request()

    def finish_request(self) -> None:
        while self._awaited:
            self._finish(self._awaited.pop(0))

    def release(self, param: nn.Parameter) -> None:
        if compat.is_in_flight(param):
            self.finish_prefetch()
        # Another engine may share the parameter, and be using it.
        if compat.is_released(param) or compat.is_in_use(param) or compat.is_inside_gathered_parameters(param):
            return
        if param in self._asked:  # the other ranks have no copy, so it must not last
            self._asked.remove(param)
            compat.free(param)
        elif param in self.to_keep:
            if self._versions.pop(param, None) != param._version:
                self._shards.forget(param)  # a module has written to the copy, as an embedding with max_norm does
            compat.free(param)
        elif not compat.is_persistent(param):
            compat.release(param)

    @contextmanager
    def asking(self, ask: Callable[[nn.Parameter], torch.Tensor]) -> Iterator[None]:
        """Inside the block each rank may need other weights, and gets them through ``ask``."""
        self._ask = ask
        try:
            yield
        finally:
            self._ask = None

    # Staleness

    def forget(self, param: nn.Parameter) -> None:
        """Drop the copies that would last. A module that is running with a kept one goes on with it."""
        if compat.is_in_flight(param):
            self.finish_prefetch()
        self._kept.pop(param, None)
        self._shards.forget(param)
        self._persistent_copies.forget(param)
        compat.drop_secondary_shard(param)
        visible = compat.is_persistent(param) and not compat.is_released(param)
        if visible and not compat.is_inside_gathered_parameters(param):
            compat.free(param)

    def follow_write(self, param: nn.Parameter) -> None:
        """A forward has changed the whole copy, and the shard with it. It is local, so no copy may go missing."""
        if param in self._kept:
            self._kept[param] = param.data
        compat.drop_secondary_shard(param)  # the release makes another

    def may_last(self, param: nn.Parameter) -> bool:
        return self.stays(param) or self._transport.has_secondary_shards

    def any_stale(self, shards: Iterable[nn.Parameter], copies: Iterable[nn.Parameter]) -> Flag:
        """Whether any of these shards, or of these persistent copies, has been written to since the gather."""
        return any_of(*(comparison.anything for comparison in self._compare(shards, copies)))

    def unusable_anywhere(self, params: Sequence[nn.Parameter], copies: bool) -> list[nn.Parameter]:
        """The parameters whose copy is stale or missing on any rank. Every rank must pass the same ones."""
        stale = {param for one in self._compare(params, params if copies else ()) for param in one.changed()}
        unusable = [param in stale or not self._has_copy(param) for param in params]
        return list(compress(params, highest(self._group, unusable)))

    def _compare(self, shards: Iterable[nn.Parameter], copies: Iterable[nn.Parameter]) -> list[Comparison]:
        return [
            self._shards.compare({param: compat.local_weights(param) for param in filter(self._has_copy, shards)}),
            self._persistent_copies.compare({p: p for p in filter(self._has_copy, copies) if compat.is_persistent(p)}),
        ]

    def _has_copy(self, param: nn.Parameter) -> bool:
        if compat.is_persistent(param):
            return not compat.is_released(param)
        return param in self._kept or compat.has_secondary_shard(param)

    def _await_prefetch(self) -> None:
        if self._in_flight:
            self._awaited.append(self._in_flight)
            self._in_flight = []

    def _start(self, params: Sequence[nn.Parameter]) -> None:
        for param in params:
            if self.stays(param) or param not in self._shards:  # nothing vouches for a secondary shard of these
                compat.drop_secondary_shard(param)
        self._log.add("gather", params)
        self._log.count_collective()
        self._transport.start(params)

    def _finish(self, params: Sequence[nn.Parameter]) -> None:
        self._transport.wait(params)
        lasting = list(filter(self.may_last, params))
        self._record(lasting)
        for param in lasting:
            if param in self.to_keep and not compat.is_persistent(param):
                with torch.inference_mode(False):
                    # A view of a larger buffer would keep all of that alive, beyond the budget.
                    if param.untyped_storage().nbytes() > param.nbytes:
                        compat.keep_for_present_stream(param.data)  # the buffer is the all-gather stream's
                        param.data = param.data.clone()
                    self._kept[param], self._versions[param] = param.data, param._version

    def _record(self, params: Sequence[nn.Parameter]) -> None:
        try:
            self._shards.record({p: compat.local_weights(p) for p in params if not compat.has_secondary_shard(p)})
            self._persistent_copies.record({param: param for param in params if compat.is_persistent(param)})
        except torch.OutOfMemoryError:
            # After a step the other ranks would not hear of it. A copy with no checksum is only gathered again.
            if not all(map(self.stays, params)):
                raise
            for param in params:
                self._shards.forget(param)
                self._persistent_copies.forget(param)
