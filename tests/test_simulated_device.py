"""The simulated device itself: its checks fire, its counts are exact, and it is built once."""

import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from tests.support import simulated_device
from tests.support.engines import device
from tests.support.simulated_device import build

simulated = pytest.mark.ranks(2, simulated=True)


@simulated
def test_ops_refuse_the_host_tensors_that_cuda_refuses():
    here, host = torch.ones(3, device=device()), torch.ones(3)
    for mix in (
        lambda: here + host,
        lambda: host * here.sum(),
        lambda: torch.cat([here, host]),
        lambda: here.index_select(0, torch.tensor([0])),
        lambda: torch.tensor(1.0).add_(here.sum()),
        lambda: torch._foreach_add_([here], [host]),
    ):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            mix()
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        host[torch.tensor([0], device=device())]
    with pytest.raises(TypeError, match="can't convert sim:0 device type tensor to numpy"):
        here.numpy()


@simulated
def test_ops_take_the_host_tensors_that_cuda_takes():
    here = torch.arange(3.0, device=device())
    assert (here * torch.tensor(2.0)).tolist() == [0, 2, 4]
    assert here[torch.tensor([2, 0])].tolist() == [2, 0]
    here[1:].copy_(torch.tensor([7, 8]))
    assert here.tolist() == [0, 7, 8]


@simulated
def test_a_parameter_moves_by_assignment_to_its_data():
    param = torch.nn.Parameter(torch.ones(2))
    for target in (device(), torch.device("cpu")):
        earlier_graph = param.sum()  # It keeps the gradient accumulator of the other device alive.
        param.data, param.grad = param.data.to(target), None
        (param * 3).sum().backward()
        assert param.device == param.grad.device == target != earlier_graph.device
        assert param.grad.tolist() == [3, 3]


@simulated
def test_collectives_refuse_what_nccl_refuses():
    here = torch.ones(2, 2, device=device())
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_gather([torch.empty(2, 2), torch.empty(2, 2)], here)
    with pytest.raises(ValueError, match="contiguous"):
        dist.broadcast(here[:, 0], src=0)
    dist.all_reduce(here[1])
    assert here.tolist() == [[1, 1], [2, 2]]


@simulated
def test_launches_and_waits_are_recorded():
    accelerator, here = get_accelerator(), torch.ones(3, device=device())
    waiting = [
        accelerator.synchronize,
        accelerator.current_stream().synchronize,
        here.tolist,
        here[0].item,
        here.nonzero,
        lambda: here[torch.tensor([1])],
        lambda: here.copy_(torch.ones(3)),
        dist.barrier,
    ]
    for action in [*waiting, lambda: here.to("cpu", non_blocking=True), accelerator.Stream().synchronize]:
        with simulated_device.recording() as record:
            here.view(3, 1).add_(1)
            action()
        assert record.launches[0][:2] == ("aten::add", f"{__name__}.test_launches_and_waits_are_recorded")
        assert len(record.waits) == (action in waiting), (action, record.waits)
    with simulated_device.recording() as record:
        accelerator.synchronize()
        accelerator.synchronize()
    assert len(record.waits) == 1


@simulated
def test_pinned_buffers_are_recorded():
    accelerator = get_accelerator()
    with simulated_device.recording() as record:
        buffer = accelerator.pin_empty(4, dtype=torch.bfloat16)
        assert buffer.is_cpu and buffer.isnan().all()
        assert record.pinned == {buffer.untyped_storage()}
        accelerator.unpin_memory(buffer)
        assert not record.pinned
        with pytest.raises(AssertionError, match="not pinned"):
            accelerator.unpin_memory(buffer)


@simulated
def test_live_and_peak_bytes_are_exact():
    accelerator = get_accelerator()
    gc.collect()  # Otherwise an earlier test's tensors could be freed between two readings.
    torch.empty(10_000, device=device())
    accelerator.reset_peak_memory_stats()
    start, allocations = accelerator.memory_allocated(), simulated_device.allocation_count()

    def live_and_peak():
        return accelerator.memory_allocated() - start, accelerator.max_memory_allocated() - start

    whole = torch.empty(100, device=device())
    view, host = whole[:10], whole.cpu()
    del whole
    assert live_and_peak() == (400, 400)
    half = host.to(device(), torch.bfloat16)
    del view
    assert live_and_peak() == (200, 600)
    del half
    assert live_and_peak() == (0, 600)
    assert simulated_device.allocation_count() == allocations + 2


@simulated
def test_the_chosen_allocation_fails_on_the_chosen_rank():
    nth = 1 + dist.get_rank()
    with simulated_device.failing_allocation(nth):
        made = []
        with pytest.raises(torch.OutOfMemoryError):
            for _ in range(3):
                torch.empty(0, device=device())
                made.append(torch.empty(5, device=device()))
        assert len(made) == nth - 1
        assert torch.ones(1, device=device()).item() == 1


@simulated
def test_a_failure_that_never_came_is_reported_and_called_off():
    with pytest.raises(AssertionError, match="made only 1"), simulated_device.failing_allocation(2):
        torch.empty(1, device=device())
    assert torch.ones(1, device=device()).item() == 1


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A source for a stand-in compiler, which copies it, counts its own runs, and on request kills its caller."""
    compiler = tmp_path / "compiler"
    compiler.write_text(f"""#!/bin/sh
        echo run >> "{tmp_path}/runs"
        while [ "$2" != -o ]; do shift; done
        cp "$1" "$3"
        if [ -n "$KILL_CALLER" ]; then kill -9 $PPID; fi
        sleep 0.2
    """)
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = tmp_path / "source.cpp"
    path.write_text("first")
    return path


def test_it_is_built_once_for_each_source_and_torch(source, monkeypatch):
    with ThreadPoolExecutor(2) as threads:
        (first,) = set(threads.map(build.library, [source, source]))
    assert first.read_text() == "first"
    source.write_text("second")
    assert build.library(source).read_text() == "second"
    monkeypatch.setattr(torch, "__version__", "another")
    build.library(source)
    assert (source.parent / "runs").read_text().count("run") == 3


@pytest.mark.timeout(120)
def test_a_killed_build_does_not_hold_up_the_next(source):
    code = "import pathlib, runpy, sys; runpy.run_path(sys.argv[1])['library'](pathlib.Path(sys.argv[2]))"
    killed = subprocess.run([sys.executable, "-c", code, build.__file__, source], env=os.environ | {"KILL_CALLER": "1"})
    assert killed.returncode == -signal.SIGKILL
    library = build.library(source)
    assert (source.parent / "runs").read_text().count("run") == 2
    assert library.read_text() == "first"
    assert not any(map(Path.is_dir, library.parent.iterdir()))
