"""The ``importance`` schedule, which draws blocks by the size of their gradients. The idea is that of MISA."""

from __future__ import annotations

import copy
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import ConfigError, name_some, warn
from ..selection import Catalog, Selected, TensorInfo, describe, elements, intersect, subtract, union
from ..selection.experts import find_experts
from .blocks import Subject, elements_allowed
from .config import ImportanceConfig
from .experts import RoutingState
from .rotation import Rotation
from .schedule import Norms, PartOf, Phase

# A running average remembers about the last ten steps in which its block trained.
_DECAY = 0.9
# This share of the mean average is added to each, so that a block with no gradient is still drawn now and then.
_FLOOR = 0.01


BlockKey = tuple[tuple[TensorInfo, str], ...] | str
"""A block's tensors, each with a digest of its part unless it is whole. It is text while the model lacks any."""


@dataclass
class ScheduleState:
    """What the schedule has learnt and drawn. Blocks go by what they hold, so another list of them can use it."""

    averages: dict[BlockKey, float] = field(default_factory=dict)
    """The running average of each block's root mean square gradient. A block that has not trained yet has none."""
    drawn: list[BlockKey] = field(default_factory=list)
    drawn_at: int | None = None
    """The first step of the interval for which those blocks were drawn."""
    routing: RoutingState = field(default_factory=RoutingState)
    """The state of the ``experts`` schedule, which has a record of its own."""

    def observe(self, gradients: Mapping[BlockKey, float], drawn_at: int) -> None:
        self.drawn, self.drawn_at = list(gradients), drawn_at
        for key, value in gradients.items():
            self.averages[key] = _DECAY * self.averages.get(key, value) + (1 - _DECAY) * value

    def follow_model(self, catalog: Catalog) -> None:
        """A replacement takes over the record of the parameter whose name it has."""
        self.restore(self.record(), catalog.tensors)

    def record(self) -> dict[str, Any]:
        """Plain data, as a checkpoint's manifest holds it."""
        averages = {_to_text(key): average for key, average in self.averages.items()}
        return {"averages": averages, "drawn": list(map(_to_text, self.drawn)), "drawn_at": self.drawn_at}

    def restore(self, record: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> None:
        """``tensors`` leads from the record's names to the model."""
        self.averages = {_to_key(text, tensors): value for text, value in record["averages"].items()}
        self.drawn, self.drawn_at = [_to_key(text, tensors) for text in record["drawn"]], record["drawn_at"]


def matrix_of(name: str, shape: Sequence[int]) -> str | None:
    """The label of the ``auto`` block that has this tensor of a layer, if any does."""
    if ".lora_" in name:  # its factors go together, since one has no gradient while the other is zero
        return name.partition(".lora_")[0] + ".lora_*"
    return name if len(shape) > 1 else None


class Importance(Rotation):
    """Fills a budget of elements with blocks: first those that have not trained yet, then the others by their odds.

    A draw depends on the steps before it, so ``at`` answers only for the present step and the next. Every rank sees the
    same norms, and so draws the same blocks.
    """

    def __init__(self, config: ImportanceConfig, subject: Subject, state: ScheduleState) -> None:
        self._can_split = subject.can_split
        super().__init__(config, subject)
        catalog = subject.catalog
        self._temperature, self._state = config.temperature, state
        self._latest: tuple[int, Phase] | None = None
        total, fixed = catalog.total_elements, elements(self.always)
        self.room = elements_allowed(config.fraction, total) - fixed
        """The elements that drawn blocks may take."""
        # A fraction that is too small for every whole matrix is more likely a mistake than a wish for slivers.
        may_cut = self._is_auto and subject.can_split
        if may_cut and any(elements(block.selected) <= self.room + fixed for block in self._blocks):
            pieces = [piece for block in self._blocks for piece in self._cut_to_fit(block)]
            self._blocks = [Phase(label, selected, (index,)) for index, (label, selected) in enumerate(pieces)]
        self._keys = [_key(block.selected) for block in self._blocks]
        sizes = {block.indices[0]: elements(subtract(block.selected, self.always)) for block in self._blocks}
        sizes = {index: size for index, size in sizes.items() if size}
        if not sizes:
            raise ConfigError("schedule.always holds every block, which leaves nothing to draw")
        self.candidates = [self._blocks[index] for index, size in sizes.items() if size <= self.room]
        """The blocks that can be drawn."""
        allows = f"schedule.fraction allows {self.room + fixed:,} of the model's {total:,} elements"
        allows += f", of which schedule.always takes {fixed:,}" if fixed else ""
        needed = f"{math.ceil((fixed + max(sizes.values())) / total * 1e6) / 1e6:g}"
        if not self.candidates:
            smallest = f"the smallest block has {min(sizes.values()):,}"
            advice = f"With a fraction of {needed}, each block would fit"
            if fixed and config.always is None:
                advice += f". By default schedule.always has what may be new: {describe(self.always)}"
            raise ConfigError(f"{allows}, and {smallest}. {advice}")
        if large := [self._blocks[index].label for index, size in sizes.items() if size > self.room]:
            warn(f"{allows}, so {name_some(large)} will never train. With a fraction of {needed}, each block would fit")

        if sum(sizes.values()) <= self.room:
            self._warn_that_nothing_rotates(f"{allows}, which is room for all {len(sizes)} blocks")

    def at(self, step: int) -> Phase:
        interval = step // self._every
        if self._latest is None or self._latest[0] != interval:
            self._latest = interval, super().at(step)
        return self._latest[1]

    def watched(self, step: int) -> list[PartOf]:
        """Several blocks may be parts of one tensor, as fused experts are."""
        phase = self.at(step)
        parts = (entry for index in phase.indices for entry in self._blocks[index].selected.items())
        return [(tensor, part) for tensor, part in parts if part != phase.selected[tensor]]

    def observe(self, step: int, norms: Norms) -> None:
        phase, gradients = self.at(step), {}
        for index in phase.indices:
            block = self._blocks[index].selected
            squares = (
                norms[tensor if part == phase.selected[tensor] else (tensor, part)] ** 2
                for tensor, part in block.items()
            )
            gradients[self._keys[index]] = math.sqrt(math.fsum(squares) / elements(block))
        # The draw is recorded only now. Until the averages change, it can be made again from them.
        self._state.observe(gradients, step - step % self._every)

    def preview(self, steps: int) -> Iterator[tuple[range, Phase]]:
        """An example, in which all blocks turn out to have the same gradient."""
        example = copy.copy(self)
        example._state, example._latest = ScheduleState(), None
        for span, phase in super(Importance, example).preview(steps):
            example._state.observe({self._keys[index]: 1.0 for index in phase.indices}, span.start)
            yield span, phase

    def reach(self) -> Selected:
        return union([self.always, *(block.selected for block in self.candidates)])

    def typical_steps(self) -> int:
        return self._every * -(-sum(elements(block.selected) for block in self.candidates) // self.room)

    def _auto_blocks(self, layers: list[tuple[str, Selected]]) -> list[tuple[str, Selected]]:
        matrices: dict[str, Selected] = defaultdict(dict)
        trainable = {tensor: part for _, layer in layers for tensor, part in layer.items()}
        found = [mixture for mixture in find_experts(self._catalog) if mixture.members or self._can_split]
        mixtures = {tensor: mixture for mixture in found for tensor in mixture.tensors}
        seen = set()
        for tensor, part in trainable.items():
            # Adapters on experts, and columns of them, stay blocks of their own.
            mixture = None if ".lora_" in tensor.name or part.dim else mixtures.get(tensor)
            if mixture is None and (matrix := matrix_of(tensor.name, tensor.shape)):
                matrices[matrix][tensor] = part
            elif mixture is not None and mixture not in seen:
                seen.add(mixture)
                experts = ((index, intersect(mixture.select([index]), trainable)) for index in range(mixture.count))
                matrices |= {mixture.label(index): expert for index, expert in experts if expert}
        if not matrices:
            raise ConfigError(
                "schedule.blocks is 'auto', and no matrix in a layer requires a gradient; list the blocks"
            )
        return list(matrices.items())

    def _cut_to_fit(self, block: Phase) -> list[tuple[str, Selected]]:
        """Cuts a matrix that is larger than the budget into equal parts."""
        (tensor, part), *others = subtract(block.selected, self.always).items() or block.selected.items()
        if others or len(pieces := part.cut(self.room)) == 1:
            return [(block.label, block.selected)]
        return [(describe({tensor: piece}), {tensor: piece}) for piece in pieces]

    def _draw(self, interval: int) -> Iterable[int]:
        # A draw that a load has restored goes first, so it stands unless the budget or the model has changed.
        drawn = set(self._state.drawn if self._state.drawn_at == interval * self._every else ())
        uniforms, log_odds = self._uniforms(interval), self._log_odds()

        def place(block: Phase) -> tuple[bool, bool, float]:
            # Taking the smallest exponential variates, with the odds as rates, is a weighted draw without replacement.
            key, variate = self._keys[block.indices[0]], -math.log1p(-uniforms[block.indices[0]]) or math.ulp(0.0)
            return key not in drawn, key in log_odds, math.log(variate) - log_odds.get(key, 0.0)

        taken, room = dict(self.always), self.room
        for block in sorted(self.candidates, key=place):
            if (size := elements(subtract(block.selected, taken))) <= room:
                room -= size
                taken |= {tensor: part | taken.get(tensor) for tensor, part in block.selected.items()}
                yield block.indices[0]

    def _log_odds(self) -> dict[BlockKey, float]:
        """The odds of each block that has trained. They are a power of its average, whatever the loss's scale."""
        known = self._state.averages
        averages = {key: known[key] for key in self._keys if key in known}
        floor = _FLOOR * math.fsum(averages.values()) / max(len(averages), 1) or 1.0
        return {key: math.log1p(average / floor) / self._temperature for key, average in averages.items()}


def _key(block: Selected) -> BlockKey:
    return tuple((tensor, "" if part.is_whole else f"#{part.digest()}") for tensor, part in block.items())


def _to_text(key: BlockKey) -> str:
    return key if isinstance(key, str) else " ".join(tensor.name + digest for tensor, digest in key)


def _to_key(text: str, tensors: Mapping[str, TensorInfo]) -> BlockKey:
    key, name = [], ""
    for word in text.split(" "):
        stem = re.sub(r"#[0-9a-f]{16}$", "", word)
        if (name := name + stem) in tensors:
            key.append((tensors[name], word.removeprefix(stem)))
            name = ""
        else:  # a name may hold a space
            name += " "
    return text if name else tuple(key)
