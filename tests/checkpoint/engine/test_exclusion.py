"""``exclude_frozen_parameters`` leaves out the base model and nothing else, and a load insists on that base."""

import pytest
import torch

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint.storage.reader import Reader
from tests.support.engines import BF16, raises_everywhere
from tests.support.models import Block
from tests.support.runs import Counting, assert_identical, edit, host_weights, local_state, start, step

pytestmark = pytest.mark.every_stage


def kept(engine, directory):
    engine.save_checkpoint(directory, exclude_frozen_parameters=True)
    return [parameter.name for parameter in Reader.open(directory).manifest.parameters if not parameter.omitted]


TOUCHED = ["gain", "layers.0.norm.bias", "layers.1.linear.weight", "head.bias"]


def train_and_save(directory):
    engine = start(["layers.1.linear.weight"], **BF16)
    step(engine)
    dsx.set_trainable(engine, ["gain"])  # trainable once, though it never changes
    dsx.set_trainable(engine, ["head.bias"])
    edit(engine, "layers.0.norm.bias", lambda bias: bias[0].add_(1))  # changes one rank's shard alone
    assert kept(engine, directory / "small") == TOUCHED
    engine.save_checkpoint(directory / "full")
    return {name: tensor.float().tolist() for name, tensor in host_weights(engine).items()}


def resume_and_save(directory, expected):
    fingerprints = [parameter.fingerprint for parameter in Reader.open(directory / "small").manifest.parameters]
    # A full checkpoint brings the base along, so the model may start from anything.
    for name, seed in ("small", 0), ("full", 1):
        engine = start(["head.bias"], seed=seed, **BF16)
        engine.load_checkpoint(directory / name)
        assert {name: tensor.float().tolist() for name, tensor in host_weights(engine).items()} == expected
        assert kept(engine, directory / "again") == TOUCHED
        assert [p.fingerprint for p in Reader.open(directory / "again").manifest.parameters] == fingerprints


@pytest.mark.every_stage(0)
def test_what_was_ever_trained_or_edited_is_written_across_resumes(launch, tmp_path):
    expected, _ = launch(2, train_and_save, directory=tmp_path)
    for size in (2, 3):
        launch(size, resume_and_save, directory=tmp_path, expected=expected)


def with_one_bit_changed():
    model = Counting()
    model.layers[2].linear.weight.data.view(torch.int32)[-1, -1] ^= 1
    return model


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_a_wrong_base_is_refused_however_strict_the_load(tmp_path):
    saved = start()
    step(saved)
    saved.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
    engine = start(make=with_one_bit_changed)
    before = local_state(engine)
    for arguments in ({}, {"load_module_strict": False}, {"load_module_only": True}):
        with raises_everywhere(dsx.CheckpointError, "another base model: it leaves out layers.2.linear.weight, and"):
            engine.load_checkpoint(tmp_path, **arguments)
    assert_identical(local_state(engine), before)

    unchecked = start(make=with_one_bit_changed, block={"checkpoint": {"check_base": False}})
    unchecked.load_checkpoint(tmp_path)
    own = {"layers.2.linear.weight": before["shards"]["layers.2.linear.weight"]}
    assert_identical(local_state(unchecked)["shards"], local_state(saved)["shards"] | own)


@pytest.mark.ranks(2)
def test_a_layer_never_lands_in_another_of_the_same_size(tmp_path):
    saved = start(["layers.2"])
    step(saved)
    saved.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
    for arguments in ({}, {"load_module_only": True}):
        engine = start(["layers.1"])
        engine.load_checkpoint(tmp_path, load_module_strict=False, **arguments)
        assert_identical(local_state(engine)["shards"], local_state(saved)["shards"])


@pytest.mark.ranks(2)
def test_narrowed_weights_do_not_pass_for_the_base(tmp_path):
    start(block={"checkpoint": {"frozen_dtype": "bf16"}}).save_checkpoint(tmp_path / "narrow")
    engine = start()
    engine.load_checkpoint(tmp_path / "narrow")
    names = kept(engine, tmp_path / "small")
    assert "embed.weight" in names and "layers.0.norm.weight" not in names  # ones survive the narrowing
    resumed = start()
    resumed.load_checkpoint(tmp_path / "small")
    assert_identical(local_state(resumed), local_state(engine))


def add_layer(model):
    torch.manual_seed(2)
    model.layers.append(Block().requires_grad_(False))


@pytest.mark.ranks(2)
def test_a_module_added_in_mid_run_is_written_and_needed(tmp_path):
    saved, engine = start(), start()
    add_layer(saved.module)
    assert sum(name.startswith("layers.3") for name in kept(saved, tmp_path)) == 4
    with raises_everywhere(dsx.CheckpointError, "the model lacks layers.3.norm.weight"):
        engine.load_checkpoint(tmp_path)
    add_layer(engine.module)
    engine.load_checkpoint(tmp_path)
    assert_identical(local_state(engine), local_state(saved))


@pytest.mark.ranks(2)
def test_what_a_schedule_can_reach_is_written(tmp_path):
    stages = [{"step": 0, "trainable": ["gain"]}, {"step": 2, "trainable": ["head.bias"]}]
    block = {"schedule": {"type": "stages", "stages": stages}}
    saved, engine = start(None, block=block), start(None, block=block)
    step(saved)
    assert kept(saved, tmp_path) == ["gain", "head.bias"]
    engine.load_checkpoint(tmp_path)
    for each in (saved, engine):
        step(each, 2)
    assert_identical(local_state(engine), local_state(saved))
