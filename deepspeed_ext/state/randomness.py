"""Gives all ranks the same random numbers while each makes the same step of an optimizer that may draw some."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..distributed.collectives import broadcast
from ..distributed.shard_math import Partition


@contextmanager
def first_ranks_randomness(partition: Partition, device: torch.device) -> Iterator[None]:
    """Rank 0's generators advance as they would without us, and the other ranks' stay. Call it on every rank."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    own = [generator.get_state() for generator in generators]
    common = broadcast(torch.cat(own), partition.group).cpu().split([len(state) for state in own])
    for generator, state in zip(generators, common, strict=True):
        generator.set_state(state.clone())
    try:
        yield
    finally:
        for generator, state in zip(generators, own, strict=True) if partition.rank else ():
            generator.set_state(state)
