"""Step -> selection. Internal and pure: ranks agree, and a resume lands in the right place, with no state."""

from .config import ScheduleConfig
from .schedule import Phase, Schedule, ScheduleSource, bind

__all__ = ["Phase", "Schedule", "ScheduleConfig", "ScheduleSource", "bind"]
