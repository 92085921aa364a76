"""Master weights, optimizer state and step count of the elements that joined together. See Note [Vocabulary]."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from .. import compat, ops
from ..ops.functional import newest_values
from ..selection import Part
from .placement import Placement
from .shard import Shard
from .tables import pack, shares_of, table_of, unpack

if TYPE_CHECKING:
    from .update_rule import RuleState, UpdateRule

PartsByShard = Mapping[Shard, Part]
Gradients = Mapping["Cohort", torch.Tensor]
"""Each cohort's gradient, laid out like its master, or in the shape that the optimizer sees."""


@dataclass(frozen=True)
class Piece:
    """One shard's share of a part of its tensor, and its place in a cohort."""

    shard: Shard
    part: Part
    table: ops.Table
    """Where the elements lie in the shard, and so in its slot."""
    offset: int
    """Where they start in the cohort's flat tensors."""

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.narrow(0, self.offset, self.table.numel)

    def locate(self, inner: Part) -> ops.Table:
        """Where a subset of the part lies among this piece's packed elements."""
        own = self.shard.stretch_of(self.part)
        return table_of(inner.among(self.part), own.start, own.stop)


def lay_out(parts: PartsByShard) -> tuple[dict[Shard, Piece], int]:
    """Pieces end to end, and their total size on this rank."""
    pieces, offset = {}, 0
    for shard, part in parts.items():
        pieces[shard] = Piece(shard, part, shard.table(part), offset)
        offset += pieces[shard].table.numel
    return pieces, offset


class Cohort:
    """Owns the master weights, the optimizer state and the step count of elements that became trainable together."""

    def __init__(self, rule: UpdateRule, group: int, pieces: dict[Shard, Piece], master: torch.Tensor) -> None:
        self._rule = rule
        self.group = group
        self.pieces = pieces
        self.allocation = master
        """The object that ``StateMemory`` gave and expects back."""
        self.param = torch.nn.Parameter(master)
        self.key = self.param
        """The parameter that the optimizer steps, and under which it keeps the state."""
        self.is_divisible = rule.placement_in(group) is Placement.ELEMENTS
        """If false, the cohort has one piece, which the optimizer treats as one parameter."""
        self.is_held = True
        """Whether this rank has any of the state."""
        self.steps = 0
        """The step count. The optimizer has it too, but not on a rank where the cohort is empty."""
        self.warming_up = False
        """Whether the cohort joined after step 0, and has yet to reach its full rate."""
        self.rested: int | None = None
        """The steps since a flag froze it, if it is to be parked after a few."""

    @property
    def master(self) -> torch.Tensor:
        return self.param.data

    @property
    def state(self) -> RuleState:
        """The optimizer's state. Its tensors are the live ones."""
        return self._rule.state_of(self)

    def update_state(self, entries: Mapping[str, Any]) -> None:
        self._rule.update_state(self, entries)

    @property
    def parts(self) -> dict[Shard, Part]:
        return {shard: piece.part for shard, piece in self.pieces.items()}

    def forget_state(self) -> None:
        self._rule.forget(self)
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
        """Takes over edits to the weights."""
        master, shard = piece.of(self.master), piece.shard.weights
        if master.dtype == shard.dtype:
            pack(shard, piece.table, master)
        else:
            pack(shard, piece.table, weights := torch.empty_like(master, dtype=shard.dtype))
            master.copy_(newest_values(master, weights))

    def take_over(self, source: Cohort) -> None:
        """Copies the master, state and step count of the elements in common. One cohort must contain the other."""
        self.steps, self.warming_up, self.rested = source.steps, source.warming_up, source.rested
        if not (self.master.numel() and source.master.numel()):
            return
        (moments, other), own = source.state, self.state.entries
        allocate = torch.Tensor.new_empty if len(self.master) <= len(source.master) else torch.Tensor.new_zeros
        added = {key: allocate(value, self.master.shape) for key, value in moments.items() if key not in own}
        added |= {key: value.clone() if torch.is_tensor(value) else value for key, value in other.items()}
        self.update_state(own := added | own)
        pairs = [(source.master, self.master), *((value, own[key]) for key, value in moments.items())]
        for shard in self.pieces.keys() & source.pieces.keys():
            ours, theirs = self.pieces[shard], source.pieces[shard]
            splits = ours.part.numel <= theirs.part.numel
            table = theirs.locate(ours.part) if splits else ours.locate(theirs.part)
            for old, new in pairs:
                if splits:
                    pack(theirs.of(old), table, ours.of(new))
                else:
                    unpack(theirs.of(old), table, ours.of(new))

    def move_into(self, master: torch.Tensor, state: Mapping[str, Any]) -> None:
        """Goes on with these copies of the master and the state, which are on another device."""
        self.param.data = self.allocation = master
        self.update_state(state)


class WholeCohort(Cohort):
    """One tensor, or its selected rows or columns as one smaller tensor, for an optimizer that needs it whole.

    The master is sharded like any other. The state is on the owner, or on every rank. See Note [Placement].
    """

    def __init__(
        self, rule: UpdateRule, group: int, pieces: dict[Shard, Piece], master: torch.Tensor, owner: int | None
    ) -> None:
        super().__init__(rule, group, pieces, master)
        (piece,) = pieces.values()
        self.shard, self.part, self.owner = piece.shard, piece.part, owner
        self.is_held = owner in (None, self.shard.partition.rank)
        self.shares: list[int] = shares_of(self.part, self.shard.partition.world_size).tolist()
        self._placeholder = master.new_zeros(()).expand(seen_shape(self.part))
        self.key = torch.nn.Parameter(self._placeholder)
        vars(self.key).update(_options_of(self.shard.param, self.part))

    def show(self, whole: torch.Tensor | None) -> None:
        """Gives ``key`` these flat values. Between steps it has only its shape."""
        self.key.data = self._placeholder if whole is None else whole.view(self._placeholder.shape)


def seen_shape(part: Part) -> tuple[int, ...]:
    """The shape in which an optimizer sees a part."""
    return part.shape if part.is_whole else part.packed_shape


def _options_of(param: torch.Tensor, part: Part) -> dict[str, Any]:
    """Some optimizers read options from a parameter's attributes, as Muon does."""
    attributes = compat.public_attributes(param)
    options = {name: value for name, value in attributes.items() if isinstance(value, bool | int | float | str)}
    if not part.is_whole and not part.dim:
        options.pop("muon_num_heads", None)  # some rows do not make up the heads
    return options
