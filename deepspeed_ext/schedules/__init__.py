"""Schedules map a step count to a selection. This package is internal.

All ranks agree, and a resumed run continues in the right place, because a schedule is a pure function. The exceptions
are ``importance`` and ``experts``, whose state is the same on all ranks and goes into checkpoints.
"""

from .binding import ScheduleSpec, bind
from .config import ScheduleConfig
from .experts import Experts
from .importance import Importance, ScheduleState
from .schedule import Norms, PartOf, Phase, Schedule

__all__ = [
    "Experts",
    "Importance",
    "Norms",
    "PartOf",
    "Phase",
    "Schedule",
    "ScheduleConfig",
    "ScheduleSpec",
    "ScheduleState",
    "bind",
]
