"""The checks. Each runs on every rank, raises if it fails, and returns what its line is to say."""

from __future__ import annotations

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from .. import compat, ops
from ..api.summary import summary
from ..api.trainable import set_trainable
from ..distributed.collectives import broadcast_object, gather_objects
from ..errors import ConfigError, SelectionError
from ..messages import clip
from .pair import Mismatch, Pair
from .settings import Settings

# In each sequence some elements stay, some leave, some join, and some come back.
_TENSORS = [["model.layers.0", "model.norm"], ["model.layers.2", "model.norm", "lm_head"], ["model.layers.0"]]
_ROWS = [
    ["model.embed_tokens.weight[3:60:2]", "lm_head.weight[-5:]"],
    ["model.embed_tokens.weight[20:90:3]", "lm_head.weight[-9:]", "model.layers.1.mlp.up_proj.bias[::4]"],
    ["model.embed_tokens.weight[:50:2]"],
]
_COLUMNS = [
    ["*.down_proj.weight[:, ::5]", "model.layers.1.self_attn.v_proj.weight[:, 8:16]"],
    ["*.down_proj.weight[:, ::3]", "model.layers.3.mlp.gate_proj.weight[:, 1::7]"],
    ["*.down_proj.weight[:, ::5]"],
]
_MIXED = [_TENSORS[0] + _ROWS[0] + _COLUMNS[0][1:], _TENSORS[1][:2] + _ROWS[1]]

_STEPS = 2
_TIMED_ROUNDS = 9


class NamedCheck(NamedTuple):
    name: str
    run: Callable[[], str]
    may_compile: bool = False


def all_checks(settings: Settings, folder: Path) -> list[NamedCheck]:
    return [
        NamedCheck("kernels", _kernels, may_compile=True),
        NamedCheck("first step", partial(_first_step, settings), may_compile=True),
        NamedCheck("switches", partial(_switches, settings, _TENSORS)),
        NamedCheck("rows", partial(_switches, settings, _ROWS)),
        NamedCheck("columns", partial(_switches, settings, _COLUMNS)),
        NamedCheck("kept weights", partial(_kept_weights, settings)),
        NamedCheck("save and resume", partial(_save_and_resume, settings, folder)),
        NamedCheck("your selection", partial(_own_selection, settings)),
        NamedCheck("times", partial(_times, settings)),
    ]


def _kernels() -> str:
    choices = {device.type: ops.prepare(device) for device in (compat.current_device(), torch.device("cpu"))}
    if wrong := [choice.reason for choice in choices.values() if choice.is_faulty]:
        raise Mismatch(wrong[0])
    own = [
        f"compiled for {kind}" if choice.compiled else f"plain torch on {kind}, since {choice.reason.splitlines()[0]}"
        for kind, choice in choices.items()
    ]
    return "; ".join(dict.fromkeys(state for states in gather_objects(None, own) for state in states))


def _first_step(settings: Settings) -> str:
    with Pair(settings, settings.config()) as pair:
        pair.train(1)
        dtype, optimizer = compat.data_types(pair.engine)[0], type(pair.engine.basic_optimizer).__name__
        note = "" if pair.compares_updates else ", whose update has no reference here"
    return f"stage {settings.stage}, {str(dtype).removeprefix('torch.')}, {optimizer}{note}"


def _switches(settings: Settings, selections: list[list[str]]) -> str:
    with Pair(settings, settings.config({"trainable": selections[0]})) as pair:
        _train_each(pair, selections)
    return f"{_STEPS * len(selections)} steps and {len(selections) - 1} switches equal unsharded PyTorch"


def _train_each(pair: Pair, selections: list[list[str]]) -> None:
    for selection in selections:
        set_trainable(pair.engine, selection)
        pair.train(_STEPS)


def _kept_weights(settings: Settings) -> str:
    block = {"trainable": _MIXED[0], "keep_gathered": "all"}
    with Pair(settings, settings.config(block, overlap_comm=True)) as pair:
        _train_each(pair, _MIXED)
        for selection in _MIXED:
            set_trainable(pair.engine, selection)
            pair.engine.empty_partition_cache()  # the copies are made again while the device is busy
            for _ in range(_STEPS):
                pair.step_unchecked()
            pair.check_forward()
        kept = len(summary(pair.engine).gathered)
    return f"{kept} tensors kept, with overlap_comm" if kept else "overlap_comm only: below stage 3 all are whole"


def _save_and_resume(settings: Settings, parent: Path) -> str:
    is_first = dist.get_rank() == 0
    if is_first:
        parent.mkdir(parents=True, exist_ok=True)
    folder = broadcast_object(None, tempfile.mkdtemp(prefix="deepspeed-ext-selftest-", dir=parent) if is_first else "")
    try:
        with Pair(settings, settings.config({"trainable": _MIXED[0]})) as pair:
            for selection in _MIXED:  # the second save links to files of the first
                _train_each(pair, [selection])
                pair.engine.save_checkpoint(folder)
            with Pair(settings, settings.config({"trainable": _MIXED[0]}), seed=1) as resumed:
                resumed.engine.load_checkpoint(folder)
                resumed.expect_as(pair)
                for one in (pair, resumed):
                    one.train(_STEPS)
                resumed.check_same_as(pair)
        dist.barrier()
    finally:
        if is_first:
            shutil.rmtree(folder, ignore_errors=True)
    return f"two saves in {parent}, and the resumed run is the same"


def _own_selection(settings: Settings) -> str:
    if not settings.selection:
        return "skipped: the block has none"
    try:
        pair = Pair(settings, settings.config(settings.selection))
    except (SelectionError, ConfigError) as error:  # the rest of the config has worked in the checks before
        return f"skipped: it does not fit the tiny model ({clip(str(error))})"
    with pair:
        pair.train(3 * _STEPS)
    return f"{3 * _STEPS} steps equal unsharded PyTorch"


def _times(settings: Settings) -> str:
    def timed(action: Callable[[], object]) -> float:
        dist.barrier()
        began = time.perf_counter()
        action()
        get_accelerator().synchronize()
        return (time.perf_counter() - began) * 1e3

    steps, switches = [], []
    with Pair(settings, settings.config({"trainable": _TENSORS[1]})) as pair:
        for number in range(_TIMED_ROUNDS):
            switches.append(timed(partial(set_trainable, pair.engine, _TENSORS[number % 2])))
            steps.append(timed(pair.step_unchecked))
        pair.check_forward()
    return f"a step of 2 micro-batches {statistics.median(steps):.1f} ms, a switch {statistics.median(switches):.1f} ms"
