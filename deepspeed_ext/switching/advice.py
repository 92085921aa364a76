"""Warnings about runs that work as asked but probably not as meant. Each is given once."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterable, Mapping
from weakref import WeakKeyDictionary

from ..errors import name_some, warn
from ..selection import Part, Selected, TensorInfo, intersect
from ..state.cohort_store import FEW_STEPS
from .plan import Plan


class Advisor:
    """Watches switches and steps on this rank, and remembers which warnings it has given."""

    def __init__(self) -> None:
        self._steps = 0
        self._drops: deque[tuple[int, Mapping[TensorInfo, Part]]] = deque()  # a module may be deleted
        self._untrained: set[TensorInfo] = set()  # joined since the last step
        self._given: set[str] = set()

    def after_switch(self, plan: Plan, rounded_away: list[str], scheduled: bool) -> None:
        dropped = {t: part for t, part in plan.leaving.items() if t not in self._untrained and t not in plan.redivided}
        wanted_back = [tensor.name for _, parts in self._drops for tensor in intersect(plan.joining, parts)]
        if dropped and plan.on_freeze == "drop" and not scheduled:  # a schedule may well draw a block again soon
            self._drops.append((self._steps, WeakKeyDictionary(dropped)))
        self._untrained = {*plan.joining, *plan.resuming, *(self._untrained & plan.target.keys())}
        if wanted_back and self._first("wanted back"):
            warn(
                f"{name_some(dict.fromkeys(wanted_back))} became trainable again within {FEW_STEPS} steps of being "
                "frozen, and their optimizer state was dropped in between. If parts of the model take turns, as in a "
                "GAN, set on_freeze to 'keep' or 'offload'"
            )
        if rounded_away and self._first("rounding"):
            warn(
                f"{name_some(dict.fromkeys(rounded_away), limit=3)} were frozen after too few steps, at too low a "
                "learning rate, for their 16-bit weights to hold the update: dropping the masters probably rounds much "
                "of it away. Set drop_rounding to 'stochastic', or on_freeze to 'keep' or 'offload'"
            )

    def before_redividing(self, plan: Plan, active: Selected, with_state: Container[TensorInfo]) -> None:
        """Warns if the switch drops state that the user has asked to keep, or that of elements which train on."""
        staying = intersect(active, plan.target)
        lost = [t.name for t in plan.redivided if plan.on_freeze != "drop" or t in with_state or t in staying]
        if lost and self._first("redivided"):
            warn(
                f"{name_some(lost)} start with fresh optimizer state. A tensor does so when it goes from rows to "
                "columns, or the reverse, and at any change of its selection if the optimizer is not elementwise"
            )

    def on_unused(self, label: str, names: Iterable[str]) -> None:
        """A loss depends on none of the named tensors, which are all that train."""
        self._given.update(f"no gradient for {name}" for name in names)
        if self._first(f"unused {label}"):
            warn(
                f"the loss of a batch does not depend on {label}, which is all that trains now, so that batch adds a "
                "zero gradient. If the model never uses it, leave it out"
            )

    def on_foreign_hooks(self, names: list[str]) -> None:
        """The named tensors train under weight decay, and have someone else's gradient hook."""
        if names and self._first("foreign hooks"):
            warn(
                f"{name_some(names)} have a gradient hook and weight decay. If the hook zeroes rows to freeze them, "
                "they will still decay; select the trainable rows with set_trainable instead"
            )

    def on_added_groups(self, scheduler: object, count: int) -> None:
        if len(getattr(scheduler, "base_lrs", range(count))) < count and self._first("added groups"):
            warn(
                f"a param group was added after the {type(scheduler).__name__} was built. As in PyTorch, a scheduler "
                "that has a list with an entry for each group, such as base_lrs, needs one for the new group too"
            )

    def expect_gradients(self, tensors: Iterable[TensorInfo]) -> None:
        """A load has made these tensors trainable, and the model may not be set up to use them."""
        self._untrained = set(tensors)

    def after_step(self, without_gradient: Iterable[TensorInfo]) -> None:
        thawed, self._untrained = self._untrained, set()
        self._steps += 1
        while self._drops and self._steps - self._drops[0][0] > FEW_STEPS:
            self._drops.popleft()
        starved = [t.name for t in without_gradient if t in thawed and self._first(f"no gradient for {t.name}")]
        if starved:
            warn(
                f"{name_some(starved)} became trainable but got no gradient in their first step. If the loss never "
                "uses them, leave them out"
            )

    def _first(self, topic: str) -> bool:
        first = topic not in self._given
        self._given.add(topic)
        return first
