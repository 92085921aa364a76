"""Runs the checks in every rank, prints a line for each, and ends the job at the first failure or hang."""

from __future__ import annotations

import faulthandler
import logging
import os
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
import torch.multiprocessing
from deepspeed.accelerator import get_accelerator

from .. import compat
from ..errors import DeepSpeedExtError, DeepSpeedExtWarning
from . import ranks
from .checks import NamedCheck, all_checks
from .pair import Mismatch
from .settings import Settings

# A check that may compile kernels, ours or DeepSpeed's, gets this many times the limit.
_COMPILING = 8


class Trial(NamedTuple):
    settings: Settings
    folder: Path | None
    limit: float
    """The seconds after which a check counts as hanging."""


def run_in_new_ranks(trial: Trial, count: int) -> int:
    """Returns the exit status."""
    running: Any = torch.multiprocessing.get_context("spawn").Array("c", 64)
    try:
        torch.multiprocessing.spawn(_local_rank, (trial, count, ranks.free_port(), running), count)
    except torch.multiprocessing.ProcessExitedException as error:
        if error.exit_code != 1:  # otherwise the rank has said why
            ending = error.signal_name or f"status {error.exit_code}"
            _say("FAILED", running.value.decode(), f"rank {error.error_index} ended with {ending}")
        return 1
    return 0


def _local_rank(rank: int, trial: Trial, count: int, port: int, running: Any) -> None:
    torch.set_num_threads(1)
    run_in_this_rank(trial, partial(ranks.join_locally, rank, count, port), running)


def run_in_this_rank(trial: Trial, join: Callable[[], None] = ranks.join, running: Any = None) -> None:
    """It returns only if all checks pass. ``running`` gets the name of each, for the process that has started us."""
    _be_quiet()

    def run(check: NamedCheck) -> None:
        if running is not None:
            running.value = check.name.encode()
        _run_watched(check, trial.limit * (_COMPILING if check.may_compile else 1))

    run(NamedCheck("ranks", partial(_connect, join)))
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1
    spans_machines = dist.get_world_size() > int(local_ranks)
    # Machines seldom share their temporary folder.
    folder = trial.folder or (Path.cwd() if spans_machines else Path(tempfile.gettempdir()))
    for check in all_checks(trial.settings, folder.absolute()):
        run(check)
    if dist.get_rank() == 0:
        print("All checks passed.", flush=True)
    dist.destroy_process_group()


def _connect(join: Callable[[], None]) -> str:
    join()
    device, count = compat.current_device(), dist.get_world_size()
    dist.all_reduce(total := torch.ones(1, device=device))
    if total.item() != count:
        raise Mismatch(f"{count} ranks have added up their ones to {total.item()}")
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else device.type
    return f"{count} on {hardware}, over {dist.get_backend()}"


def _run_watched(check: NamedCheck, limit: float) -> None:
    watchdog = threading.Timer(limit, _hang, (check.name, limit))
    watchdog.daemon = True
    watchdog.start()
    faulthandler.dump_traceback_later(2 * limit, exit=True)  # for a hang that keeps the interpreter's lock
    try:
        outcome = check.run()
        get_accelerator().synchronize()
        dist.barrier()
    except (Mismatch, DeepSpeedExtError) as error:
        _fail(check.name, str(error))
    except Exception as error:
        traceback.print_exc()
        _fail(check.name, repr(error))
    finally:
        watchdog.cancel()
        faulthandler.cancel_dump_traceback_later()
    if dist.get_rank() == 0:
        verdict, _, reason = outcome.partition(": ") if outcome.startswith("skipped: ") else ("ok", "", outcome)
        _say(verdict, check.name, reason)


def _hang(name: str, limit: float) -> None:
    faulthandler.dump_traceback()
    _fail(name, f"it hangs, with no result after {limit:g} s")


def _fail(name: str, reason: str) -> NoReturn:
    """The other ranks may be in a collective, for which an orderly exit would wait."""
    _say("FAILED", name, f"on rank {os.environ.get('RANK', '?')}: {reason}")
    sys.stderr.flush()
    os._exit(1)


def _say(verdict: str, name: str, text: str) -> None:
    print(f"{verdict:8}{name:17}{text}\n", end="", flush=True)  # one write, since all ranks share the stream


def _be_quiet() -> None:
    """Our advice is about the self-test's own switches. DeepSpeed calls collectives that torch has deprecated."""
    for name in ("DeepSpeed", "deepspeed_ext"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for category in (DeepSpeedExtWarning, FutureWarning):
        warnings.simplefilter("ignore", category)
