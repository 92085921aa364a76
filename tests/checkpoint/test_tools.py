"""Reading, inspecting, verifying and converting checkpoints with no engine."""

import json
import runpy
import shutil
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint import load_state_dict_from_zero_checkpoint, read_state_dict
from deepspeed_ext.cli import main
from deepspeed_ext.compat import is_before
from tests.checkpoint import format_1
from tests.checkpoint.format_1 import FIXTURE
from tests.support.engines import BF16, adamw, initialize, make_config
from tests.support.models import Net, build
from tests.support.runs import Counting, assert_identical, edit, file_of, flip_byte, start, step, two_groups


def run(*arguments):
    return main(list(map(str, arguments)))


def test_inspect(capsys):
    assert run("inspect", FIXTURE) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["embed.weight[1:3,5]", "active", "0", "2"] in lines and ["parked.bias", "parked", "0", "2"] in lines
    assert run("inspect", FIXTURE / "global_step3", "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert [summary[key] for key in ("world_size", "elements", "trainable_elements", "omitted_elements")] == [
        2,
        69,
        9,
        12,
    ]
    assert run("inspect", FIXTURE, "--tag", "other") == 1
    assert "there is no checkpoint at" in capsys.readouterr().err


def test_verify_names_every_damaged_file_and_a_wrong_base(tmp_path, capsys):
    base = dict(format_1.Model().base.state_dict(prefix="renamed."))
    save_file(base, tmp_path / "right.safetensors")
    save_file({name: -tensor for name, tensor in base.items()}, tmp_path / "wrong.safetensors")
    assert run("verify", FIXTURE, "--base", tmp_path / "right.safetensors") == 0
    assert "100%" in capsys.readouterr().err
    assert run("verify", FIXTURE, "--base", tmp_path / "wrong.safetensors") == 1
    assert "another base model: it leaves out base.weight" in capsys.readouterr().err
    assert_identical(read_state_dict(FIXTURE, dtype="fp32", base=tmp_path)["base.bias"], base["renamed.bias"])

    copy = shutil.copytree(FIXTURE, tmp_path / "copy")
    flipped, missing = file_of(copy, "state.exp_avg/0/kept.weight", 1), file_of(copy, "buffer/0")
    flip_byte(flipped)
    missing.unlink()
    assert run("verify", copy) == 1
    errors = capsys.readouterr().err
    assert f"{flipped} is damaged" in errors and f"cannot read {missing}" in errors


def test_loading_a_plain_model_changes_nothing_if_it_fails(tmp_path):
    copy = shutil.copytree(FIXTURE, tmp_path / "copy")
    flip_byte(file_of(copy, "weight/0/parked.bias", 1))
    other_base, extra = format_1.Model(), format_1.Model()
    other_base.base.bias.data[0] += 1
    extra.more = torch.nn.Linear(1, 1)
    for model, directory, match in [
        (format_1.Model(), copy, "is damaged"),
        (other_base, FIXTURE, "another base model"),
        (extra, FIXTURE, "the checkpoint lacks more.weight"),
    ]:
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        with pytest.raises(dsx.CheckpointError, match=match):
            load_state_dict_from_zero_checkpoint(model, directory)
        assert_identical(dict(model.state_dict()), before)
    assert load_state_dict_from_zero_checkpoint(extra, FIXTURE, strict=False).calls[0] == 3


@pytest.mark.ranks(1)
def test_an_edit_outranks_a_kept_master_and_overflow_is_refused(tmp_path):
    engine = start(["head"], make=Counting, **BF16)
    step(engine)
    master = engine.optimizer.get_full_hp_param(engine.module.head.bias).cpu()
    dsx.set_trainable(engine, ["gain"], on_freeze="keep")
    edit(engine, "head.bias", lambda bias: bias[0].fill_(2.0**17))
    engine.save_checkpoint(tmp_path)
    master[0] = 2.0**17
    assert_identical(read_state_dict(tmp_path, dtype=torch.float32)["head.bias"], master)
    with pytest.raises(dsx.CheckpointError, match=r"head\.bias holds the value 131072, which overflows float16"):
        read_state_dict(tmp_path, dtype="fp16")
    with pytest.raises(dsx.CheckpointError, match="partitioned"):
        load_state_dict_from_zero_checkpoint(engine.module, tmp_path)


def save_both(directory):
    """Saves the same weights and masters in DeepSpeed's format and in ours."""
    model = build(partial(Net, tied=True))
    model.layers[0].requires_grad_(False)
    optimizer = adamw(two_groups(param for param in model.parameters() if param.requires_grad))
    plain = initialize(model, make_config(None, **BF16), optimizer)
    step(plain)
    for name in ("plain", "ours"):
        plain.save_checkpoint(directory / name, "from-plain")
    ours = start(make=partial(Net, tied=True), scheduler=None, **BF16)
    ours.load_checkpoint(directory / "plain")
    ours.save_checkpoint(directory / "ours")


def run_script(monkeypatch, path, *arguments):
    monkeypatch.setattr(sys, "argv", [str(path), *map(str, arguments)])
    monkeypatch.syspath_prepend(path.parent)
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as stop:
        assert stop.code == 0
    monkeypatch.delitem(sys.modules, "zero_to_fp32", raising=False)


def read_output(folder):
    paths = [path for path in folder.iterdir() if path.suffix != ".json"]
    loaded = [load_file(path) if path.suffix == ".safetensors" else torch.load(path) for path in paths]
    for index in folder.glob("*.index.json"):
        located = {name: path.name for path, tensors in zip(paths, loaded, strict=True) for name in tensors}
        assert json.loads(index.read_text())["weight_map"] == located
    return {name: tensor.detach() for tensors in loaded for name, tensor in tensors.items()}


def test_the_scripts_take_deepspeeds_arguments_and_give_its_output(launch, tmp_path, monkeypatch):
    launch(2, save_both, directory=tmp_path)
    for script, *arguments in [
        ("zero_to_fp32.py", "--max_shard_size", "1KB"),
        ("zero_to_fp32.py",),
        ("zero_to_torch.py", "--dtype", "fp16", "--safe_serialization"),
        ("zero_to_fp32.py", "-t", "from-plain", "--exclude_frozen_parameters"),
    ]:
        if is_before("0.20.3") and script == "zero_to_torch.py":  # DeepSpeed's is missing, or fails on tied weights
            continue
        shutil.rmtree(tmp_path / "plain-out", ignore_errors=True)  # in older releases an earlier index would stay
        for name in ("plain", "ours"):
            run_script(monkeypatch, tmp_path / name / script, tmp_path / name, tmp_path / f"{name}-out", *arguments)
        outputs = [tmp_path / "ours-out", tmp_path / "plain-out"]
        ours, theirs = map(read_output, outputs)
        if is_before("0.20.2") and "--dtype" not in arguments and "-t" not in arguments:
            theirs = {name: tensor.float() for name, tensor in theirs.items()}  # it may leave frozen ones in 16 bits
        assert_identical(ours, theirs)
        ours, theirs = ({path.name for path in folder.iterdir() if "-of-" not in path.name} for folder in outputs)
        assert ours == theirs
    run_script(monkeypatch, tmp_path / "ours" / script, tmp_path / "ours", tmp_path / "out", "-d")  # DeepSpeed's fails

    functions = runpy.run_path(str(FIXTURE / "zero_to_fp32.py"))  # as the first release wrote it
    state = functions["get_fp32_state_dict_from_zero_checkpoint"](FIXTURE, exclude_frozen_parameters=True)
    assert_identical(state, read_state_dict(FIXTURE, dtype="fp32"))
    with pytest.warns(dsx.DeepSpeedExtWarning, match="the output lacks base.weight"):
        functions["convert_zero_checkpoint_to_fp32_state_dict"](FIXTURE, tmp_path / "out")
