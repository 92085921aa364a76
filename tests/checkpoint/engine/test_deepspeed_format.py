"""A run in progress on plain DeepSpeed moves over."""

import argparse
import collections
import datetime
import os
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint import read_state_dict
from tests.state.test_other_optimizers import WarmsUp
from tests.support.engines import BF16, FP16, adamw, initialize, make_config, raises_everywhere, trainable_names
from tests.support.models import build
from tests.support.runs import (
    Counting,
    assert_identical,
    decay,
    host_weights,
    local_state,
    on_first_rank,
    start,
    step,
    two_groups,
)
from tests.support.twin import TIGHT

TIED = partial(Counting, tied=True)
# In a step that raises the loss scale, DeepSpeed divides by the new one, so such a step cannot be compared.
GROWS_ONCE = {"fp16": {**FP16["fp16"], "loss_scale_window": 4}}


def start_plain(first, make=Counting, optimizer=adamw, **top):
    model = build(make)
    for name, param in model.named_parameters():
        param.requires_grad_(name.startswith(first))
    optimizer = optimizer(two_groups(param for param in model.parameters() if param.requires_grad))
    return initialize(model, make_config(None, {"sub_group_size": 30}, **top), optimizer, lr_scheduler=decay)


def run_plain(directory):
    engine = start_plain(("embed", "layers.1", "gain"), TIED)
    step(engine)
    engine.save_checkpoint(directory, client_state={"epoch": 3})
    step(engine, 2)
    return {name: tensor.numpy() for name, tensor in host_weights(engine).items()}


def move_over(directory, expected):
    engine = start(["layers.2"], seed=1, make=TIED)
    path, client_state = engine.load_checkpoint(directory)
    assert os.path.dirname(path) == str(directory / "global_step1") and client_state == {"epoch": 3}
    assert (engine.global_steps, engine.module.calls, engine.module.seen.any()) == (1, 1, True)
    step(engine, 2)
    assert_close(host_weights(engine), {name: torch.from_numpy(array) for name, array in expected.items()}, **TIGHT)


def test_a_plain_deepspeed_run_goes_on_at_any_world_size(launch, tmp_path):
    expected, _ = launch(2, run_plain, directory=tmp_path)
    for size in (2, 3):
        launch(size, move_over, directory=tmp_path, expected=expected)
    with pytest.raises(dsx.CheckpointError, match="written by plain DeepSpeed"):
        read_state_dict(tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [BF16, GROWS_ONCE], ids=["bf16", "fp16"])
def test_deepspeed_has_deleted_an_empty_group(tmp_path, options):
    plain = start_plain(("head.bias", "layers.0.norm"), **options)
    assert len(plain.optimizer.param_groups) == 1
    step(plain, 5)
    plain.save_checkpoint(tmp_path)
    engine = start(["head.bias"], seed=1, **options)
    engine.load_checkpoint(tmp_path)
    assert trainable_names(engine) == ["layers.0.norm.weight", "layers.0.norm.bias", "head.bias"]
    assert_identical(host_weights(engine), host_weights(plain))
    assert vars(engine.optimizer.loss_scaler) == vars(plain.optimizer.loss_scaler)
    for each in (plain, engine):
        step(each, 2)
    assert [group["weight_decay"] for group in engine.optimizer.param_groups] == [0.1, 0.0]
    assert (engine.get_lr()[1], engine.optimizer.loss_scale) == (plain.get_lr()[0], plain.optimizer.loss_scale)
    masters = [each.optimizer.get_full_hp_param(each.module.head.bias) for each in (engine, plain)]
    assert_close(*masters, **TIGHT)


@pytest.mark.ranks(2)
def test_a_deepspeed_checkpoint_without_frozen_weights_and_with_a_flag_flipped(tmp_path):
    plain = start_plain(("layers.2", "head"))
    step(plain)
    plain.save_checkpoint(tmp_path, "small", exclude_frozen_parameters=True)
    plain.module.head.requires_grad_(False)
    plain.save_checkpoint(tmp_path, "flipped")

    engine = start(["layers.1"])
    with raises_everywhere(dsx.CheckpointError, "the checkpoint lacks gain, embed.weight"):
        engine.load_checkpoint(tmp_path, "small")
    engine.load_checkpoint(tmp_path, "small", load_module_strict=False)
    assert_identical(host_weights(engine), host_weights(plain))
    engine.load_checkpoint(tmp_path, "flipped")
    assert engine.optimizer.refresh_trainable().left == ("head.weight", "head.bias")


class ElementwiseWarmsUp(WarmsUp):
    elementwise_update = True


class Marker:
    """Unpickling it leaves a file."""

    def __init__(self, path):
        self.path = str(path)

    def __setstate__(self, state):
        open(state["path"], "w").close()


@pytest.mark.every_stage
@pytest.mark.ranks(2)
@pytest.mark.parametrize("trains", [True, False], ids=["trains", "no optimizer"])
def test_a_pickled_object_is_named_and_runs_only_once_it_is_allowed(tmp_path, trains, stage):
    plain, mark = start_plain("head"), tmp_path / "mark"
    data = {"args": argparse.Namespace(out=tmp_path), "at": datetime.date(2020, 1, 2), "best": np.float32(0.5)}
    data["history"] = collections.defaultdict(list, loss=[collections.deque([1.0, 2.0], maxlen=2)])
    step(plain)
    plain.save_checkpoint(tmp_path, "data", client_state={**data, "rng": np.random.get_state()})
    plain.save_checkpoint(tmp_path, "code", client_state={"marker": Marker(mark)})
    config = make_config(zero={"stage": stage if stage == 3 else 0})  # stages 1 and 2 need an optimizer
    engine = start(seed=1) if trains else initialize(build(Counting, 1), config, optimizer=None)
    with raises_everywhere(dsx.CheckpointError, r"holds tests.*Marker.*torch.serialization.add_safe_globals"):
        engine.load_checkpoint(tmp_path, "code")
    assert not mark.exists()
    with torch.serialization.safe_globals([Marker, argparse.Namespace]):
        allowed = set(torch.serialization.get_safe_globals())
        _, loaded = engine.load_checkpoint(tmp_path, "data")
        assert_identical({key: loaded[key] for key in data}, data)
        assert_identical(host_weights(engine), host_weights(plain))
        engine.load_checkpoint(tmp_path, "code")
        assert mark.exists() and set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_the_optimizers_own_state_moves_over_and_the_config_says_what_trains(tmp_path):
    optimizer = partial(adamw, cls=ElementwiseWarmsUp)
    plain = start_plain("head", optimizer=optimizer)
    step(plain)
    plain.save_checkpoint(tmp_path)
    engine = start(["head"], optimizer=optimizer)
    engine.load_checkpoint(tmp_path)
    assert engine.basic_optimizer.calls == plain.basic_optimizer.calls > 0
    if plain.zero_optimization_stage():  # stage 0 would need an optimizer with the same parameters
        engine = start(None, optimizer=optimizer, block={"trainable": ["head.bias", "gain"]})
        engine.load_checkpoint(tmp_path)
        assert trainable_names(engine) == ["gain", "head.bias"]


@pytest.mark.ranks(2)
def test_saving_over_each_others_tags_and_damage(tmp_path):
    plain, engine = start_plain("head"), start()
    plain.save_checkpoint(tmp_path, "tag")
    engine.save_checkpoint(tmp_path, "tag")
    assert not list(tmp_path.rglob("*.pt"))
    dist.barrier()
    plain.save_checkpoint(tmp_path, "tag")
    before = local_state(engine)
    with raises_everywhere(dsx.CheckpointError, "now holds two checkpoints"):
        engine.load_checkpoint(tmp_path)

    step(plain)
    plain.save_checkpoint(tmp_path, "later")
    name = "zero_pp_rank_1_mp_rank_00_model_states.pt"
    on_first_rank(lambda: os.replace(tmp_path / "tag" / name, tmp_path / "later" / name))
    with raises_everywhere(dsx.RankMismatchError, "rank 0: step 1 of 2 ranks; rank 1: step 0 of 2 ranks"):
        engine.load_checkpoint(tmp_path)
    on_first_rank(lambda: os.truncate(tmp_path / "later" / name, 500))
    with raises_everywhere(dsx.CheckpointError, f"on rank 1: cannot read .*{name}"):
        engine.load_checkpoint(tmp_path)
    assert_identical(local_state(engine), before)
