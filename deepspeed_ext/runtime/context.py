"""The objects that a step and a switch both work with."""

from __future__ import annotations

from typing import NamedTuple

from ..state.offloaded_state import OffloadedState
from ..state.trainable_state import TrainableState
from .backend import Backend
from .condition import Condition
from .coordinator import Coordinator
from .window import GradientWindow


class Runtime(NamedTuple):
    backend: Backend
    state: TrainableState
    offloaded: OffloadedState
    window: GradientWindow
    coordinator: Coordinator
    condition: Condition
