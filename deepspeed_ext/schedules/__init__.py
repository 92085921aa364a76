"""Schedules map a step count to a selection. This package is internal.

A schedule is a pure function with no state, so all ranks agree and a resumed run continues in the right place.
"""

from .config import ScheduleConfig
from .schedule import Phase, Schedule, ScheduleSource, bind

__all__ = ["Phase", "Schedule", "ScheduleConfig", "ScheduleSource", "bind"]
