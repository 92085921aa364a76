"""Master weights, optimizer state and step count of rows that joined together. See Note [Vocabulary]."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .. import ops
from ..selection import Rows
from .inner_optimizer import forget_parameter, state_of
from .runs import pack, unpack
from .shard import Shard

RowsByShard = Mapping[Shard, Rows]


@dataclass(frozen=True)
class Piece:
    """Some rows of one shard, and their place in a cohort."""

    shard: Shard
    rows: Rows
    table: ops.RunTable
    """Where the rows lie in the shard, and so in its slot."""
    offset: int
    """Where they start in the cohort's flat tensors."""

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.narrow(0, self.offset, self.table.numel)

    def locate(self, part: Piece) -> np.ndarray:
        """The runs of the cohort's flat tensors that hold ``part``, a subset of these rows."""
        own, runs = self.table.runs, part.table.runs.copy()
        packed_starts = self.offset + np.cumsum(own[:, 1]) - own[:, 1]
        around = np.searchsorted(own[:, 0], runs[:, 0], side="right") - 1
        runs[:, 0] += packed_starts[around] - own[around, 0]
        return runs


def lay_out(rows: RowsByShard) -> tuple[dict[Shard, Piece], int]:
    """Pieces end to end, and their total size on this rank."""
    pieces, offset = {}, 0
    for shard, picked in rows.items():
        pieces[shard] = Piece(shard, picked, shard.table(picked), offset)
        offset += pieces[shard].table.numel
    return pieces, offset


class Cohort:
    """Owns the master weights, the optimizer state and the step count of rows that became trainable together.

    To the inner optimizer it is one flat parameter, so the optimizer never sees a frozen element.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, group: int, pieces: dict[Shard, Piece], master: torch.Tensor
    ) -> None:
        self.optimizer = optimizer
        self.group = group
        self.pieces = pieces
        self.allocation = master
        """The object that ``StateMemory`` gave and expects back."""
        self.param = torch.nn.Parameter(master)
        self.steps = 0
        """The step count. The optimizer has it too, but not on a rank where the cohort is empty."""
        self.warming_up = False
        """Whether it joined after step 0, and has yet to reach its full rate."""
        self.rested: int | None = None
        """The steps since a flag froze it, if it is to be parked after a few."""

    @property
    def master(self) -> torch.Tensor:
        return self.param.data

    @property
    def state(self) -> MutableMapping[str, Any]:
        return state_of(self.optimizer, self.param)

    @property
    def rows(self) -> dict[Shard, Rows]:
        return {shard: piece.rows for shard, piece in self.pieces.items()}

    def moments(self) -> dict[str, torch.Tensor]:
        """The optimizer's state that has one value for each element."""
        shape = self.param.shape
        return {key: value for key, value in self.state.items() if torch.is_tensor(value) and value.shape == shape}

    def forget_state(self) -> None:
        forget_parameter(self.optimizer, self.param)
        self.steps = 0

    def read_weights(self) -> None:
        for piece in self.pieces.values():
            pack(piece.shard.weights, piece.table, piece.of(self.master))

    def write_weights(self, scratch: torch.Tensor | None = None) -> None:
        """``scratch`` is memory like the master's. Masters are rounded there if they must go to another device."""
        for piece in self.pieces.values():
            values, weights = piece.of(self.master), piece.shard.weights
            if scratch is not None and weights.device != values.device and weights.itemsize < values.itemsize:
                values = piece.of(scratch).view(weights.dtype)[: len(values)].copy_(values)
            unpack(values, piece.table, weights)

    def follow_weights(self, piece: Piece) -> None:
        """Take over edits to the weights. An element whose weight is still its rounded master keeps its low bits."""
        master, shard = piece.of(self.master), piece.shard.weights
        if master.dtype == shard.dtype:
            pack(shard, piece.table, master)
        else:
            weights = torch.empty_like(master, dtype=shard.dtype)
            pack(shard, piece.table, weights)
            master.copy_(torch.where(master.to(weights.dtype) == weights, master, weights))

    def copy_from(self, source: Cohort) -> None:
        """Take over the master, moments and step count of our rows, which are a subset of the source's."""
        self.rested = source.rested
        self.steps, self.warming_up = source.steps, source.warming_up
        if not self.master.numel():
            return
        moments = source.moments()
        for key, value in source.state.items():
            self.state[key] = value.new_empty(self.master.shape) if key in moments else _copy(value)
        for shard, piece in self.pieces.items():
            table = ops.RunTable(source.pieces[shard].locate(piece))
            pack(source.master, table, piece.of(self.master))
            for key, value in moments.items():
                ops.gather(value, table, piece.of(self.state[key]))

    def absorb(self, source: Cohort) -> None:
        """Take over the master, moments and step count of the source's rows, which are a subset of ours."""
        self.rested = source.rested
        self.steps, self.warming_up = source.steps, source.warming_up
        if not source.master.numel():
            return
        moments = source.moments()
        for key, value in source.state.items():
            if key not in self.state:
                self.state[key] = value.new_zeros(self.master.shape) if key in moments else _copy(value)
        for shard, piece in source.pieces.items():
            table = ops.RunTable(self.pieces[shard].locate(piece))
            unpack(piece.of(source.master), table, self.master)
            for key, value in moments.items():
                ops.scatter(piece.of(value), table, self.state[key])

    def copy_state_to(self, device: torch.device) -> dict[str, torch.Tensor]:
        """A scalar stays where the optimizer put it: a step count is on the device if fused, and else on the host."""
        return {key: value.to(device) for key, value in self.state.items() if torch.is_tensor(value) and value.dim()}

    def move_into(self, master: torch.Tensor, state: Mapping[str, torch.Tensor]) -> None:
        """Go on with these copies."""
        self.param.data = self.allocation = master
        self.state.update(state)


def _copy(value: Any) -> Any:
    return value.clone() if torch.is_tensor(value) else value
