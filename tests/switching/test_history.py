"""The steps that each layer has trained, from the engine to the chart of ``deepspeed-ext inspect``."""

import json

import pytest
from torch import nn

import deepspeed_ext as dsx
from deepspeed_ext.cli import main
from tests.checkpoint.format_1 import FIXTURE
from tests.support.engines import FP16, initialize, make_config, train_step
from tests.support.models import build, own_batch


def train_and_save(folder, selections, stage, load=False):
    engine = initialize(build(), make_config({"trainable": ["gain"]}, {"stage": stage}, **FP16))
    if load:
        engine.load_checkpoint(folder)
    for selection in selections:
        if selection is None:
            engine.backward(engine(own_batch(engine.module)) * float("inf"))
            engine.step()
        else:
            dsx.set_trainable(engine, selection)
            train_step(engine)
    engine.save_checkpoint(folder)


def test_inspect_charts_the_steps_of_both_halves_of_a_run(launch, tmp_path, capsys):
    first = [["layers.0.norm", "embed[3]"], None, ["layers.0.linear.weight", "embed[4]"]]
    launch(2, train_and_save, folder=tmp_path, selections=first, stage=3)
    launch(3, train_and_save, folder=tmp_path, selections=[["layers.0", "layers.2"]], stage=1, load=True)
    assert main(["inspect", str(tmp_path)]) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()[-7:]] == [
        ["layer", "steps", "trained", "of", "3"],
        ["gain", "0", "·" * 30],
        ["embed", "2", "█" * 20 + "·" * 10],
        ["layers.0", "3", "█" * 30],
        ["layers.1", "0", "·" * 30],
        ["layers.2", "1", "█" * 10 + "·" * 20],
        ["head", "0", "·" * 30],
    ]
    main(["inspect", str(tmp_path), "--json"])
    tensors = json.loads(capsys.readouterr().out)["history"]["layers"][2]["tensors"]
    assert tensors == {f"layers.0.{name}": 2 for name in ("norm.weight", "norm.bias", "linear.weight")} | {
        "layers.0.linear.bias": 1
    }


def test_a_checkpoint_without_a_record_says_so(capsys):
    assert main(["inspect", str(FIXTURE)]) == 0
    assert "no record" in capsys.readouterr().out


@pytest.mark.ranks(2)
def test_counts_follow_their_tensors_to_new_names():
    engine = initialize(build(), make_config({"trainable": ["layers.1.norm"]}))
    train_step(engine)
    dsx.set_trainable(engine, ["layers.1.linear", "head"])
    train_step(engine)
    del engine.module.layers[0]
    engine.module.head = nn.Sequential(engine.module.head)
    train_step(engine)
    layers = engine.optimizer._job.index.history.record()["layers"]
    assert {layer["name"]: layer["steps"] for layer in layers if layer["steps"]} == {"layers.0": 3, "head.0": 2}
