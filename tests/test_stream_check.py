"""The simulated device finds each kind of race, and none once the usual cure is applied. See Note [Stream order]."""

import time

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from tests.support import simulated_device
from tests.support.engines import device
from tests.support.ranks import Pool


def on(stream):
    return get_accelerator().stream(stream)


def settled(size=4):
    tensor = torch.ones(size, device=device())
    get_accelerator().synchronize()
    return tensor


def read_after_write(main, side, cured):
    tensor = settled().add_(1)
    if cured:
        side.wait_stream(main)
    with on(side):
        tensor.sum()
    return tensor


def write_after_read(main, side, cured):
    tensor, event = settled(), get_accelerator().Event()
    if not cured:
        event.record()  # too early
    tensor.sum()
    if cured:
        event.record()
    with on(side):
        event.wait()
        tensor.zero_()
    return tensor


def order_through_the_host(main, side, cured):
    tensor = settled()
    with on(side):
        tensor.add_(1)
    (side if cured else main).synchronize()
    tensor.sum()


def overlapping_parts(main, side, cured):
    tensor = settled()
    tensor[:2].zero_()
    with on(side):
        tensor[2 if cured else 1 :].zero_()
    return tensor


def new_memory(main, side, cured):
    settled().sum()
    tensor = torch.empty(4, device=device())
    if cured:
        side.wait_stream(main)
    with on(side):
        tensor.zero_()
    return tensor


def freed_memory(main, side, cured):
    with on(side):
        tensor = settled()
    tensor.clone()
    if cured:
        tensor.record_stream(main)
    del tensor
    with on(side):
        torch.empty(4, device=device())


def a_copy_to_the_host(main, side, cured):
    host = torch.empty(4).copy_(settled(), non_blocking=True)
    host.view(2, 2), torch.empty_like(host)  # these read nothing
    if cured:
        main.synchronize()
    host.numpy()


def a_copy_from_the_host(main, side, cured):
    host = torch.ones(4)
    host.to(device(), non_blocking=True)
    host.sum()
    if cured:
        main.synchronize()
    host[1:].zero_()


def a_collective_in_flight(main, side, cured):
    tensor = settled()
    handle = dist.all_reduce(tensor, async_op=True)
    with on(main if cured else side):
        handle.wait()
    tensor.sum()


def the_operand_of_a_collective(main, side, cured):
    """Its handle keeps the memory only until some stream has waited."""
    handle = dist.all_reduce(settled(), async_op=True)
    torch.empty(4, device=device())
    with on(main if cured else side):
        handle.wait()
    time.sleep(0.05)  # for Gloo's thread to let go of it
    torch.empty(4, device=device())


RACES = [
    read_after_write,
    write_after_read,
    order_through_the_host,
    overlapping_parts,
    new_memory,
    freed_memory,
    a_copy_to_the_host,
    a_copy_from_the_host,
    a_collective_in_flight,
    the_operand_of_a_collective,
]


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("race", RACES, ids=lambda race: race.__name__)
def test_a_race_is_found_and_its_cure_accepted(race):
    main, side = get_accelerator().current_stream(), get_accelerator().Stream()
    _alive = race(main, side, cured=False)
    with pytest.raises(AssertionError, match=f"nothing makes .*{race.__name__}"):
        simulated_device.check_streams()
    _alive = race(main, side, cured=True)
    simulated_device.check_streams()


def test_a_race_fails_the_test_that_has_it():
    with Pool(1, simulated=True) as pool, pytest.raises(pytest.fail.Exception, match="streams race"):
        pool.run(race_and_return, {})


def race_and_return():
    freed_memory(get_accelerator().current_stream(), get_accelerator().Stream(), cured=False)
