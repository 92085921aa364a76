"""A group of processes that stays up from test to test. A failure or a hang ends it, and the next test gets another."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch

from tests.support import simulated_device
from tests.support.simulated_device import build

# Room for the first test on a machine to compile DeepSpeed's ops.
TIME_LIMIT = int(os.environ.get("TEST_TIME_LIMIT", "400"))

_context = multiprocessing.get_context("forkserver")

always_simulated = False
"""Set by ``pytest --simulated-device``, so that it also reaches the pools that tests start themselves."""
stage = 3
"""The ZeRO stage of the test that is running. It reaches the ranks with each call."""


def launchable_ranks():
    """A real launcher gives each rank a GPU of its own. The ranks of a ``Pool`` share them."""
    return torch.cuda.device_count() if torch.cuda.is_available() and not always_simulated else sys.maxsize


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Pool:
    def __init__(self, size, simulated=False):
        # Importing DeepSpeed may initialize CUDA, which does not survive a fork. The ranks import this module, and a
        # simulated one can hide the GPUs only if it has not looked for them yet, so the question is asked here.
        _context.set_forkserver_preload([] if torch.cuda.is_available() else ["tests.support.preload"])
        device_library = build.library() if simulated or always_simulated else None
        self.alive = True
        self._log = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        self._pipes, self._processes = [], []
        port = free_port()
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (rank, size, port, theirs, self._log.name, device_library)
            process = _context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, arguments):
        for pipe in self._pipes:
            pipe.send((function, arguments, stage))
        results, deadline = {}, time.monotonic() + TIME_LIMIT
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, timeout=max(deadline - time.monotonic(), 0))
            if not ready:
                for process in self._processes:
                    os.kill(process.pid, signal.SIGUSR1)
                    time.sleep(0.2)
                self._fail(f"no result within {TIME_LIMIT} s; the ranks' stacks are in the output")
            for pipe in ready:
                try:
                    passed, results[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    self._fail(f"rank {self._pipes.index(pipe)} died")
                if passed is None:
                    self.close()
                    pytest.skip(results[pipe])
                if not passed:
                    self._fail(f"on rank {self._pipes.index(pipe)}:\n{results[pipe]}")
        print(self._log.read(), end="")
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        self.alive = False
        for process in self._processes:
            process.kill()
            process.join()
        self._log.close()

    def _fail(self, message):
        print(self._log.read(), end="")
        self.close()
        pytest.fail(message, pytrace=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _skip_what_cannot_be_compiled():
    """DeepSpeed compiles an optimizer such as FusedAdam when a test first makes one."""
    from deepspeed.accelerator import get_accelerator

    from deepspeed_ext.ops import toolchain

    bases = get_accelerator().get_op_builder("FusedAdamBuilder").__mro__
    builder = next(cls for cls in bases if cls.__name__ == "OpBuilder")
    compile_op = builder.jit_load

    def compile_or_skip(self, *args, **kwargs):
        try:
            return compile_op(self, *args, **kwargs)
        except Exception:
            if toolchain.find_cxx() is None:
                pytest.skip(f"DeepSpeed's {self.name} needs a C++ compiler")
            if torch.cuda.is_available() and toolchain.find_nvcc() is None:
                pytest.skip(f"DeepSpeed's {self.name} needs nvcc")
            raise

    builder.jit_load = compile_or_skip


def _serve(rank, size, port, pipe, log, device_library):
    global stage
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    if device_library:
        simulated_device.install(device_library)

    import deepspeed
    from deepspeed.accelerator import get_accelerator

    from deepspeed_ext.selftest.ranks import join_locally
    from tests.support.engines import destroy_engines

    torch.set_num_threads(1)
    join_locally(rank, size, port)
    _skip_what_cannot_be_compiled()
    # DeepSpeed refuses fp16 on most CPUs, where it is merely slow.
    get_accelerator().is_fp16_supported = lambda: True
    # Plain ZeRO-1 and 2 of older releases gather into a buffer that requires a gradient, which gloo refuses.
    zero12 = deepspeed.runtime.zero.stage_1_and_2
    zero12.all_gather_dp_groups = torch.no_grad()(zero12.all_gather_dp_groups)
    modules = len(sys.modules)
    while True:
        stage = 3  # receiving a test may import its module, whose constants must not depend on the test before
        try:
            function, arguments, stage = pipe.recv()
        except EOFError:
            return
        try:
            reply = (True, function(**arguments))
            destroy_engines()
            if device_library:
                simulated_device.check_streams()
            # Older releases would use hpZ in every later engine.
            deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None
        except pytest.skip.Exception as skip:
            reply = (None, skip.msg)
        except BaseException:
            reply = (False, traceback.format_exc())
        sys.stdout.flush()
        pipe.send(reply)
        # As in ``preload``, the collections of later engines are spared the libraries that this test has imported.
        if len(sys.modules) > modules + 50:
            modules = len(sys.modules)
            gc.collect()
            gc.freeze()
