"""Brings the pieces of sharded tensors together on the ranks that own them, and sends them back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import deepspeed.comm
import numpy as np
import torch
from numpy.typing import NDArray

from ..compat import current_device
from .shard_math import Partition

ROUND_SIZE = 1 << 26
"""The elements that a rank receives in one collective, unless a single tensor has more."""

_ByRank = list[list[torch.Tensor]]


def assign_owners(sizes: Sequence[int], loads: NDArray[np.int64], ties: NDArray[np.int64] | None = None) -> list[int]:
    """Gives each size, the largest first, to the rank with the lowest load, and adds it there. ``ties`` breaks ties."""
    preferred = np.arange(len(loads)) if ties is None else ties.argsort(kind="stable")
    owners = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = int(preferred[loads[preferred].argmin()])
        loads[owners[index]] += sizes[index]
    return owners


def in_rounds(sizes: Sequence[int], owners: Sequence[int | None], limit: int) -> list[list[int]]:
    """Divides the indices so that no owner has more than ``limit`` in a round. Large ones are in a round together."""
    rounds: dict[int, list[int]] = defaultdict(list)
    filling: dict[int | None, tuple[int, int]] = {}  # each owner's round, and the room that is left in it
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        number, room = filling.get(owners[index], (-1, -1))
        if sizes[index] > room:
            number, room = number + 1, limit
        filling[owners[index]] = number, room - sizes[index]
        rounds[number].append(index)
    return [sorted(indices) for indices in rounds.values()]


class Parcel(NamedTuple):
    """One flat tensor, of which each rank has a piece."""

    piece: torch.Tensor
    shares: Sequence[int]
    """The size of each rank's piece."""
    owner: int | None
    """The rank that needs the whole tensor, or None if every rank does."""


class Exchange:
    """Owns the whole tensors and the buffers. Only the constructor allocates, so that the ranks can confirm after it.

    Every rank must pass the same shares and owners, and make the same calls. A round is one all-to-all.
    """

    def __init__(self, parcels: Sequence[Parcel], partition: Partition, like: torch.Tensor) -> None:
        """The whole tensors get the dtype and the device of ``like``."""
        self._parcels, self._partition = parcels, partition
        sizes, (rank, world_size, _) = [sum(parcel.shares) for parcel in parcels], partition
        self.wholes: dict[int, torch.Tensor] = {}
        """The tensors that this rank needs, by their parcels' indices. Without other ranks they may be the pieces."""
        for index, (piece, _, owner) in enumerate(parcels):
            if world_size == 1 and (piece.dtype, piece.device) == (like.dtype, like.device):
                self.wholes[index] = piece
            elif owner in (rank, None):
                self.wholes[index] = like.new_empty(sizes[index])
        self._rounds = in_rounds(sizes, [parcel.owner for parcel in parcels], ROUND_SIZE)
        needed = [[sum(self._counts(side)) for side in self._sides(indices)] for indices in self._rounds]
        self._for_pieces, self._for_wholes = (
            like.new_empty(max(side), device=current_device()) for side in zip((0, 0), *needed, strict=True)
        )

    def gather(self) -> None:
        """Fills the whole tensors."""
        for indices in self._rounds:
            pieces, slices = self._sides(indices)
            self._swap(pieces, self._for_pieces, slices, self._for_wholes)

    def scatter(self, wanted: Container[int]) -> None:
        """Overwrites the pieces of these parcels. If every rank has a whole tensor, nothing is sent."""
        for indices in self._rounds:
            owned = [index for index in indices if index in wanted and self._parcels[index].owner is not None]
            if owned:
                pieces, slices = self._sides(owned)
                self._swap(slices, self._for_wholes, pieces, self._for_pieces)
            if common := [index for index in indices if index in wanted and self._parcels[index].owner is None]:
                pieces, slices = self._sides(common)
                _copy(slices[self._partition.rank], pieces[self._partition.rank])

    def _sides(self, indices: Iterable[int]) -> tuple[_ByRank, _ByRank]:
        """For each rank: our pieces of the tensors that it needs, and where its pieces lie in those that we need."""
        ranks = range(self._partition.world_size)
        pieces: _ByRank = [[] for _ in ranks]
        slices: _ByRank = [[] for _ in ranks]
        for index in indices:
            piece, shares, owner = self._parcels[index]
            for rank in ranks if owner is None else [owner]:
                pieces[rank].append(piece)
            for rank, own in enumerate(self.wholes[index].split(list(shares)) if index in self.wholes else ()):
                slices[rank].append(own)
        return pieces, slices

    def _counts(self, side: _ByRank) -> list[int]:
        return [0 if rank == self._partition.rank else sum(map(torch.numel, own)) for rank, own in enumerate(side)]

    def _swap(self, sent: _ByRank, outbox: torch.Tensor, received: _ByRank, inbox: torch.Tensor) -> None:
        rank, world_size, group = self._partition
        _copy(sent[rank], received[rank])
        if world_size == 1:
            return
        sent_counts, received_counts = self._counts(sent), self._counts(received)
        outbox, inbox = outbox[: sum(sent_counts)], inbox[: sum(received_counts)]
        outgoing, incoming = (
            [tensor for other, own in enumerate(side) if other != rank for tensor in own] for side in (sent, received)
        )
        _copy(outgoing, outbox.split(list(map(torch.numel, outgoing))) if outgoing else ())
        deepspeed.comm.all_to_all_single(inbox, outbox, received_counts, sent_counts, group=group)
        _copy(inbox.split(list(map(torch.numel, incoming))) if incoming else (), incoming)


def _copy(sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]) -> None:
    pairs = [(a, b) for a, b in zip(sources, targets, strict=True) if a.numel() and a.data_ptr() != b.data_ptr()]
    if pairs:
        torch._foreach_copy_([target for _, target in pairs], [source for source, _ in pairs])
