"""Checkpoints that earlier code wrote still resume exactly, and the scripts that were saved with them still run."""

import os
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from deepspeed_ext.checkpoint.storage.audit import find_damage
from deepspeed_ext.checkpoint.storage.reader import Reader
from deepspeed_ext.cli import main
from tests.checkpoint import format_1, format_2, released_run, scheduled_run
from tests.support import ranks
from tests.support.runs import on_first_rank

pytestmark = pytest.mark.every_stage


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("fixture", [released_run.FIXTURE, format_2.FIXTURE], ids=lambda path: path.name)
def test_a_released_checkpoint_continues_as_the_unbroken_run_did(fixture):
    assert_continues(fixture)


@pytest.mark.every_stage(0, 2, world_size=2)
@pytest.mark.ranks(1, 2)
def test_a_released_checkpoint_of_format_2_continues_under_its_schedule():
    engine = scheduled_run.start(ranks.stage)
    _, client_state = engine.load_checkpoint(scheduled_run.FIXTURE)
    assert (engine.global_steps, client_state) == (scheduled_run.SAVED_AT, scheduled_run.CLIENT_STATE)
    scheduled_run.resume(engine)
    assert_is_recorded(engine, scheduled_run.FIXTURE)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tag", ["global_step4", "other"])
def test_a_repeat_save_into_a_directory_of_format_1(tmp_path, tag):
    on_first_rank(lambda: shutil.copytree(released_run.FIXTURE, tmp_path, dirs_exist_ok=True))
    of_a_killed_save = tmp_path / ".saving-0123456789abcdef"
    on_first_rank(lambda: shutil.copytree(released_run.FIXTURE / "global_step4", of_a_killed_save))
    old = {path.stat().st_ino for path in tmp_path.rglob("frozen-*")}
    engine = released_run.start()
    engine.load_checkpoint(tmp_path)
    engine.save_checkpoint(tmp_path, tag, client_state=released_run.CLIENT_STATE)
    engine.destroy()
    assert sorted(os.listdir(tmp_path / tag)) == ["manifest.json", "ranks"] and not any(tmp_path.glob(".*"))
    assert old & {path.stat().st_ino for path in (tmp_path / tag).rglob("*")}
    assert find_damage(Reader.open(tmp_path, "global_step4")) == []
    assert_continues(tmp_path)


@pytest.mark.parametrize("fixture", [released_run.FIXTURE, format_2.FIXTURE], ids=lambda path: path.name)
def test_a_released_checkpoint_exports(fixture, tmp_path):
    assert main(["export", str(fixture), str(tmp_path), "--dtype", "fp32"]) == 0
    expected = saved_weights(released_run.FIXTURE, torch.float32)
    assert_close(load_file(tmp_path / "model.safetensors"), expected, rtol=0, atol=0)


def assert_continues(directory):
    engine = released_run.start()
    _, client_state = engine.load_checkpoint(directory)
    assert (engine.global_steps, client_state) == (released_run.SAVED_AT, released_run.CLIENT_STATE)
    released_run.train(engine, released_run.LAST_STEP)
    assert_is_recorded(engine, released_run.FIXTURE)


def assert_is_recorded(engine, fixture):
    state = released_run.whole_state(engine)
    engine.destroy()
    # The run was recorded on CPUs. On a GPU torch's optimizer may multiply and divide in another order.
    tolerance = 0 if engine.device.type == "cpu" else 1e-6
    assert_close(state, load_file(fixture / "continued.safetensors"), rtol=tolerance, atol=tolerance)


def saved_weights(fixture, dtype):
    """Returns what the engine held at the save: the master of a weight where there was one, and else the weight."""
    state = load_file(fixture / "expected.safetensors")
    names = [key.removeprefix("weight/") for key in state if key.startswith("weight/")]
    weights = {name: state.get(f"master/{name}", state[f"weight/{name}"]) for name in names}
    if fixture == format_1.FIXTURE:  # Its record has only the parameters, and its save left the base model out.
        weights |= {"head.weight": weights["embed.weight"], "calls": torch.full((12,), 3)}
        del weights["base.weight"], weights["base.bias"]
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in weights.items()}


@pytest.mark.parametrize(
    "fixture", [format_1.FIXTURE, released_run.FIXTURE, scheduled_run.FIXTURE], ids=lambda path: path.name
)
@pytest.mark.parametrize(
    ("script", "options", "dtype"),
    [
        ("zero_to_fp32.py", [], torch.float32),
        ("zero_to_torch.py", ["--dtype", "fp16", "--safe_serialization"], torch.float16),
    ],
    ids=["zero_to_fp32", "zero_to_torch"],
)
def test_the_saved_scripts_write_the_saved_weights(fixture, script, options, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", list(map(str, [fixture / script, fixture, tmp_path, *options])))
    if (fixture, script) == (released_run.FIXTURE, "zero_to_fp32.py"):  # the others are spared the imports
        subprocess.run([sys.executable, *sys.argv], check=True, timeout=400)
    else:
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(sys.argv[0], run_name="__main__")
        assert not stopped.value.code
    written = load_file(tmp_path / "model.safetensors") if options else torch.load(tmp_path / "pytorch_model.bin")
    assert_close(written, saved_weights(fixture, dtype), rtol=0, atol=0)
