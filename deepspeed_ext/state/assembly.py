"""Makes sharded masters whole for one call of the inner optimizer. See Note [Placement]."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from ..distributed.exchange import Exchange, Parcel
from .cohort import Cohort, Gradients, WholeCohort
from .randomness import first_ranks_randomness


@contextmanager
def assembled(cohorts: Iterable[Cohort], gradients: Gradients, confirm: Callable[[], None]) -> Iterator[Gradients]:
    """Inside the block, the whole cohorts that this rank holds show their masters. Changes go back to the shards.

    It yields the gradients of the cohorts that this rank steps. Every rank must pass the same whole cohorts.
    """
    whole = [cohort for cohort in cohorts if isinstance(cohort, WholeCohort)]
    if not whole:
        yield gradients
        return
    pieces = [(c, c.master) for c in whole] + [(c, gradients[c]) for c in whole if gradients]
    parcels = [Parcel(piece, cohort.shares, cohort.owner) for cohort, piece in pieces]
    partition = whole[0].shard.partition
    is_common = whole[0].owner is None and partition.world_size > 1
    exchange = Exchange(parcels, partition, like=whole[0].master)
    confirm()
    exchange.gather()
    held = {cohort: index for index, cohort in enumerate(whole) if cohort.is_held}
    own: dict[Cohort, torch.Tensor] = {c: flat for c, flat in gradients.items() if not isinstance(c, WholeCohort)}
    try:
        for cohort, index in held.items():
            cohort.show(exchange.wholes[index])
            if gradients:
                own[cohort] = exchange.wholes[len(whole) + index].view_as(cohort.key)
        with first_ranks_randomness(partition, whole[0].master.device) if is_common else nullcontext():
            yield own
        for cohort, index in held.items():
            if cohort.key.data_ptr() != exchange.wholes[index].data_ptr():  # the optimizer has set `data`
                exchange.wholes[index].view_as(cohort.key).copy_(cohort.key.detach())
    finally:
        for cohort in held:
            cohort.show(None)
    if whole[0].owner is not None:
        confirm()
    exchange.scatter(range(len(whole)))
