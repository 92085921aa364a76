"""Lets a rank find out whether the others have come to a call, when they may be stuck in another collective.

No collective can ask them, since it would meet the one that they are in. So the ranks leave notes in the store.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from .collectives import Group
from .comparing import digest
from .roll_call import shared_store

_POLL_SECONDS = 0.2


class Meeting:
    """One kind of call, on one group of ranks."""

    def __init__(self, group: Group, name: str) -> None:
        self._store = shared_store()
        ranks = dist.get_process_group_ranks(group or dist.distributed_c10d._get_default_group())
        self._keys = {rank: f"meeting/{name}/{digest(ranks)}/{rank}" for rank in ranks}

    @contextmanager
    def attending(self, note: Any) -> Iterator[None]:
        """The other ranks can read the note until the block ends. It never waits for them."""
        self._post(json.dumps(note))
        try:
            yield
        finally:
            self._post("")

    def wait_for_notes(self, seconds: float) -> dict[int, Any]:
        """The notes by rank, as soon as there is one of each. After that many seconds, the missing ones are None."""
        store, deadline = self._store, time.monotonic() + seconds
        notes: dict[int, Any] = dict.fromkeys(self._keys if store else ())
        while store and None in notes.values() and time.monotonic() < deadline:
            for rank in [rank for rank, note in notes.items() if note is None]:
                if not (store.check([self._keys[rank]]) and (text := store.get(self._keys[rank]))):
                    time.sleep(_POLL_SECONDS)
                    break
                notes[rank] = json.loads(text)
        return notes

    def _post(self, text: str) -> None:
        if self._store:
            self._store.set(self._keys[dist.get_rank()], text)
