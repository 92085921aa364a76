"""Decides which work on the device is ordered, and finds the races. It knows nothing of torch.

Note [Stream order]
    Work on one stream runs in order. Between streams, and between a stream and the host, only a wait gives an order.
    Each stream has a vector clock, which says up to which piece of every stream's work it has waited. Three things are
    races, by the rules of CUDA and of torch's caching allocator:

    - Two accesses to the same bytes have no order, and one of them writes.
    - A stream uses new memory without waiting for the stream that allocated it, whose earlier work may still use it.
    - A stream gets memory back for its next allocation while another stream may still use it. ``record_stream`` makes
      the allocator hold the memory back until that stream has done what was queued when it was freed.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

ALLOCATION, REUSE = "the allocation", "the reuse of freed memory"


class Work(NamedTuple):
    op: str
    site: str
    """The function that has asked for it, such as ``deepspeed.runtime.zero.stage3.partition_grads``."""
    line: int = 0

    def __str__(self):
        return f"{self.op} in {self.site}:{self.line}"


class Race(NamedTuple):
    first: Work
    second: Work

    def __str__(self):
        return f"nothing makes {self.second} wait for {self.first}"


@dataclass
class _Memory:
    stream: int | None = None
    """The stream that has allocated it. The host's memory has none."""
    recorded: set = field(default_factory=set)
    accesses: dict = field(default_factory=lambda: defaultdict(dict))
    """For each stream, the time and the work of its last access of each (start, stop, writes)."""


def _join(clock, other):
    """Returns whether the clock has moved."""
    later = {stream: time for stream, time in other.items() if time > clock.get(stream, 0)}
    clock.update(later)
    return bool(later)


class Ordering:
    """Streams and memory are given by number. An event is a copy of a clock."""

    def __init__(self):
        self.races = {}
        self._clocks = defaultdict(dict)
        self._host = {}
        """What the host knows to be done. All that it queues later comes after that."""
        self._memory = defaultdict(_Memory)
        self._freed = defaultdict(list)
        """For each stream, the other streams' accesses to memory that it may hand out again."""

    # Order

    def event(self, stream=None):
        """It happens when the stream, or by default the whole device, has done what is queued now."""
        if stream is None:
            return {each: clock.get(each, 0) for each, clock in self._clocks.items()}
        return dict(self._clocks[stream])

    def wait(self, stream, event):
        if _join(self._clocks[stream], event):
            self._tick(stream)

    def host_wait(self, event):
        """Returns whether there was anything to wait for."""
        return _join(self._host, event)

    def has_happened(self, event):
        return all(time <= self._host.get(stream, 0) for stream, time in event.items())

    # Memory

    def allocate(self, stream, number, size, work):
        for other, time, earlier in self._freed.pop(stream, ()):
            if time > self._reached(stream, other):
                self.races[Race(earlier, work._replace(op=REUSE))] = None
        self._memory[number] = memory = _Memory(stream)
        memory.accesses[stream][0, size, True] = (self._clocks[stream].get(stream, 0), work._replace(op=ALLOCATION))

    def record_stream(self, number, stream):
        self._memory[number].recorded.add(stream)

    def free(self, number):
        memory = self._memory.pop(number, _Memory())
        for other, accesses in memory.accesses.items():
            if other != memory.stream and accesses:
                time, work = max(accesses.values())
                if all(time > self._reached(stream, other) for stream in (memory.stream, *memory.recorded)):
                    self._freed[memory.stream].append((other, time, work))

    def run(self, stream, work, accesses):
        """Each access is (memory, start, stop, writes). With no stream, the host makes them at once."""
        time = None if stream is None else self._tick(stream)
        for number, start, stop, writes in accesses:
            by_stream = self._memory[number].accesses
            for other, earlier in by_stream.items():
                if other != stream:
                    self._check(earlier, self._reached(stream, other), start, stop, writes, work)
                    by_stream[other] = self._unfinished(other, earlier)
            if stream is not None:
                by_stream[stream][start, stop, writes] = (time, work)

    def _check(self, earlier, reached, start, stop, writes, work):
        for (their_start, their_stop, they_write), (time, their_work) in earlier.items():
            if time > reached and (writes or they_write) and start < their_stop and their_start < stop:
                self.races[Race(their_work, work)] = None

    def _unfinished(self, stream, accesses):
        done = self._host.get(stream, 0)
        return {place: access for place, access in accesses.items() if access[0] > done}

    def _reached(self, stream, other):
        """Up to which time the other stream's work comes before what this one is given next."""
        return max(self._host.get(other, 0), 0 if stream is None else self._clocks[stream].get(other, 0))

    def _tick(self, stream):
        clock = self._clocks[stream]
        clock[stream] = clock.get(stream, 0) + 1
        return clock[stream]
