"""Starts ranks on this machine, and connects a rank to the others."""

from __future__ import annotations

import os
import socket

import deepspeed
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from .. import compat


def default_count() -> int:
    """A rank for each device. Two share a CPU, since one would not communicate."""
    return 2 if get_accelerator().device_name() == "cpu" else get_accelerator().device_count()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def join_locally(rank: int, count: int, port: int) -> None:
    """Ranks that outnumber the devices share them. NCCL refuses that, so they then use gloo."""
    accelerator = get_accelerator()
    devices = count if accelerator.communication_backend_name() in ("gloo", "ccl") else accelerator.device_count()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % devices), WORLD_SIZE=str(count))
    os.environ.update(LOCAL_WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if count > devices:  # DeepSpeed would bind the group to a device, after which gloo cannot make subgroups
        dist.init_process_group("gloo")
    join()


def join() -> None:
    """The environment names the other ranks, as a launcher leaves it."""
    compat.skip_shared_memory_op()  # it takes minutes to compile, and spins if there are more ranks than cores
    deepspeed.init_distributed(verbose=False)
    get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
