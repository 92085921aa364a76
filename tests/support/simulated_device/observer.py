"""Hears of all that the device is asked to do, finds out who has asked, and keeps the ``Ordering`` up to date."""

import contextlib
import ctypes
import functools
import sys
import threading
from dataclasses import dataclass, field

import torch

from tests.support.simulated_device.ordering import Ordering, Work

# As in device.cpp.
_ALLOCATE, _FREE, _READ, _WRITE, _RECORD_STREAM = range(5)
_NOTHING, _LAUNCH, _LAUNCH_AND_WAIT, _ON_HOST = range(4)

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)

COMPUTE_STREAM = 0


@dataclass
class Record:
    """What this rank has asked of the accelerator since the recording began."""

    launches: list[Work] = field(default_factory=list)
    waits: list[Work] = field(default_factory=list)
    """Each time that the host has waited for work that it did not yet know to be done."""
    log: list[str] = field(default_factory=list)
    """"empty host cache" for each call of that function."""
    pinned: set[torch.UntypedStorage] = field(default_factory=set)
    """The buffers from ``pin_empty`` that have not been unpinned. To unpin any other is an error."""


class Observer:
    """There is one in a process. Autograd's thread runs while the main one waits, so they share the present stream."""

    def __init__(self):
        self.record = None
        self.stream = COMPUTE_STREAM
        self._ordering = Ordering()
        self._stashes = {}
        self._lock = threading.RLock()

    def start(self, library):
        self._library, self._callback = ctypes.CDLL(str(library)), _Callback(self._hear)
        self._library.sim_set_observer(self._callback)

    @contextlib.contextmanager
    def on_stream(self, stream):
        before = self.stream
        self._library.sim_tell_news()
        self.stream = stream
        try:
            yield
        finally:
            self._library.sim_tell_news()
            self.stream = before

    def event(self, stream=None):
        with self._up_to_date() as ordering:
            return ordering.event(stream)

    def wait(self, stream, event):
        with self._up_to_date() as ordering:
            ordering.wait(stream, event)

    def host_wait(self, op, event):
        with self._up_to_date():
            self._host_wait(_work(op), event)

    def has_happened(self, event):
        return self._ordering.has_happened(event)

    def stash(self, event, tensors):
        """Keeps the tensors' memory until the event is known to have happened, or the result is called."""
        self._stashes[key := object()] = (event, [tensor.untyped_storage() for tensor in tensors])
        return functools.partial(self._stashes.pop, key, None)

    def take_races(self):
        """Returns the races since the last call, and lets the device come to rest."""
        with self._up_to_date() as ordering:
            self._host_wait(None, ordering.event())
            races, ordering.races = list(ordering.races), {}
        torch.ops.sim.stop_watching()
        return races

    @contextlib.contextmanager
    def _up_to_date(self):
        self._library.sim_tell_news()
        with self._lock:
            yield self._ordering

    def _host_wait(self, work, event):
        if self._ordering.host_wait(event) and self.record and work:
            self.record.waits.append(work)
        for key in [key for key, (stashed, _) in self._stashes.items() if self.has_happened(stashed)]:
            del self._stashes[key]

    def _hear(self, op, how, numbers, count):
        work, ordering, accesses = _work(op.decode()), self._ordering, []
        with self._lock:
            for what, memory, start, stop in zip(*[iter(numbers[: 4 * count])] * 4, strict=True):
                if what == _ALLOCATE:
                    ordering.allocate(self.stream, memory, stop, work)
                elif what == _FREE:
                    ordering.free(memory)
                elif what == _RECORD_STREAM:
                    ordering.record_stream(memory, start)
                else:
                    accesses.append((memory, start, stop, what == _WRITE))
            if accesses:
                ordering.run(None if how == _ON_HOST else self.stream, work, accesses)
                if self.record and how != _ON_HOST:
                    self.record.launches.append(work)
            if how == _LAUNCH_AND_WAIT:
                self._host_wait(work, ordering.event(self.stream))


def _work(op):
    frame = sys._getframe()
    while frame and not _is_a_site(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    if frame is None:
        return Work(op, "autograd")
    return Work(op, f"{frame.f_globals['__name__']}.{frame.f_code.co_name}", frame.f_lineno)


@functools.cache
def _is_a_site(module):
    only_passes_on = module.startswith((__package__, "deepspeed.comm", "deepspeed.utils.nvtx", "deepspeed_ext.ops"))
    return module.startswith(("deepspeed", "tests")) and not only_passes_on


observer = Observer()
