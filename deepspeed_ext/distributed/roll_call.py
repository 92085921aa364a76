"""Finds the ranks that were started without the package or without the block.

Such a rank runs plain DeepSpeed, so no collective can ask it: it would meet ours with another, and hang. The ranks
therefore leave notes in the store of ``torch.distributed``.

Note [Absent or late]
    A rank without the package leaves no note, and neither does one that is still loading its data. So each rank leaves
    a first note before DeepSpeed broadcasts the weights, which all ranks do, and looks for the others' after that.
    By then a missing note is not a late one, and the wait only covers how far a broadcast may run ahead.
"""

from __future__ import annotations

from collections import Counter
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from ..config.block import BLOCK_PATH
from ..config.given import BLOCK_VARIABLE, is_given
from ..errors import RankMismatchError
from .comparing import digest, name_ranks

GRACE = timedelta(seconds=30)

_ADVICE = (
    "Start every node with the same command, such as deepspeed-ext run --block FILE, with the package installed and "
    "the same files on each"
)

_engines_started: WeakKeyDictionary[dist.ProcessGroup, Counter[str]] = WeakKeyDictionary()


def sign_in() -> None:
    """Say that this rank has the package. Call it before the model's weights are broadcast."""
    if store := shared_store():
        store.set(f"package/{dist.get_rank()}", "")
        if is_given():
            store.set("given", "")
            store.set(f"given/{dist.get_rank()}", "")


def call_roll(group: dist.ProcessGroup, has_block: bool) -> None:
    """Raise unless all ranks of a new training engine have a block, or none. Without one it never waits."""
    store, ranks = shared_store(), dist.get_process_group_ranks(group)
    if store is None or len(ranks) == 1:
        return
    started, members = _engines_started.setdefault(dist.distributed_c10d._get_default_group(), Counter()), digest(ranks)
    started[members] += 1
    engine = f"engine/{members}/{started[members]}"
    store.set(f"{engine}/{dist.get_rank()}", "block" if has_block else "plain")
    get_accelerator().synchronize()
    if not has_block:
        if store.check(["given"]):
            lacking = [rank for rank in ranks if not store.check([f"given/{rank}"])]
            if 0 < len(lacking) < len(ranks):
                raise _without_block(lacking)
        return
    # Where the block is in the config, DeepSpeed itself stops a rank that lacks the package.
    if is_given():
        _wait(store, "package", ranks, GRACE)
    _wait(store, engine, ranks, store.timeout)  # type: ignore[attr-defined]
    notes = store.multi_get([f"{engine}/{rank}" for rank in ranks])
    if plain := [rank for rank, note in zip(ranks, notes, strict=True) if note == b"plain"]:
        raise _without_block(plain)


def shared_store() -> dist.Store | None:
    if not dist.is_initialized() or dist.get_world_size() == 1 or dist.get_backend() == "mpi":  # MPI has no store
        return None
    return dist.PrefixStore("deepspeed_ext", dist.distributed_c10d._get_default_store())


def _wait(store: dist.Store, note: str, ranks: list[int], limit: timedelta) -> None:
    try:
        store.wait([f"{note}/{rank}" for rank in ranks], limit)
    except RuntimeError:
        if absent := [rank for rank in ranks if not store.check([f"{note}/{rank}"])]:
            raise RankMismatchError(
                f"{name_ranks(absent)} did not answer within {limit.total_seconds():.0f} s, and probably never "
                f"imported deepspeed_ext. Plain DeepSpeed would train everything there. {_ADVICE}"
            ) from None


def _without_block(ranks: list[int]) -> RankMismatchError:
    return RankMismatchError(
        f"{name_ranks(ranks)} got no block, neither as {BLOCK_PATH} nor from {BLOCK_VARIABLE}, and the others did. "
        f"Plain DeepSpeed would train everything there. {_ADVICE}"
    )
