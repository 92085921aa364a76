"""Lets one process without a launcher, as in a notebook, be a job of one rank."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .. import compat
from ..config.files import read_config
from ..config.given import asks_for_block
from ..errors import ConfigError

# With port 0 the system chooses a free one, so that several notebooks can run at once.
_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# A batch script has these too, although it is one process itself.
_ALLOCATED_SIZES = ("SLURM_NTASKS", "SLURM_NPROCS")
_RANKS = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")


def discover(original: Callable, *args: Any, **kwargs: Any) -> None:
    """Replaces DeepSpeed's search for the other ranks through MPI, which it makes if no launcher has named them."""
    if not (sign := _sign_of_others()) and not dist.is_initialized():
        _become_a_job()
        return
    advice = "Start it with torchrun or deepspeed, or set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
    if sign and importlib.util.find_spec("mpi4py") is None:
        raise ConfigError(
            f"this process is one of several ({sign}), and cannot find the others without mpi4py. {advice}"
        )
    started_together = _above(_SIZES, 1)
    original(*args, **kwargs)
    if started_together and os.environ["WORLD_SIZE"] == "1":
        for name in _ALONE:  # or a second call would start with them
            del os.environ[name]
        raise ConfigError(f"this process is one of several ({started_together}), and MPI knows no other. {advice}")


def prepare_trainer(original: Callable, arguments: Any) -> None:
    """Without these variables Trainer would spread its batch over all devices, and count them in the batch size."""
    config = arguments.deepspeed
    if isinstance(config, str | os.PathLike):
        with suppress(ConfigError):  # Trainer gives its own error
            config = read_config(Path(config))
    has_block = isinstance(config, Mapping) and asks_for_block(config)
    if has_block and not dist.is_initialized() and not _sign_of_others() and not _ALONE.keys() <= os.environ.keys():
        _become_a_job()
    original(arguments)


def is_launched() -> bool:
    """Whether a launcher has started this process, as one of a job's ranks."""
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys() or _above(_SIZES, 1) is not None


def _become_a_job() -> None:
    os.environ.update(_ALONE)
    compat.skip_shared_memory_op()


def _sign_of_others() -> str | None:
    """Names a variable which shows that this process may be one of several."""
    sign = _above((*_SIZES, *_ALLOCATED_SIZES), 1) or _above(_RANKS, 0)
    has_size = any(name in os.environ for name in (*_SIZES, *_ALLOCATED_SIZES))
    # Some launchers tell a process only its rank, so the first looks like a lone one.
    unsized = (name for name in _RANKS if name in os.environ and name != "LOCAL_RANK" and not has_size)
    return sign or next((f"{name}={os.environ[name]}" for name in unsized), None)


def _above(names: tuple[str, ...], limit: int) -> str | None:
    values = ((name, os.environ.get(name, "")) for name in names)
    return next((f"{name}={value}" for name, value in values if value.isdecimal() and int(value) > limit), None)
