"""``Twin`` compares the norms with PyTorch's after every step of every test. This file has the rest."""

import csv
import math
from collections import Counter

import pytest
import torch
import torch.distributed as dist

import deepspeed_ext as dsx
from benchmarks.traffic import Traffic
from tests.support.engines import FP16, initialize, make_config, raises_everywhere, train_step
from tests.support.models import Block, build, own_batch
from tests.support.twin import Twin

pytestmark = pytest.mark.every_stage


@pytest.mark.every_stage(1)
@pytest.mark.ranks(3)
def test_they_are_those_of_the_last_step_on_every_rank(tmp_path):
    twin = Twin(["layers.1.linear", "embed.weight[2:4]"], gradient_clipping=1e-3, **FP16)
    assert dsx.gradient_norms(twin.engine) == dsx.gradient_norms(build()) == {}
    twin.train(3)
    norms, everyones = dsx.gradient_norms(twin.engine), [None] * dist.get_world_size()
    dist.all_gather_object(everyones, norms)
    assert list(norms) == ["embed.weight", "layers.1.linear.weight", "layers.1.linear.bias"]
    assert all(theirs == norms for theirs in everyones)
    twin.select(["head"])
    with Traffic() as sent:
        assert dsx.gradient_norms(twin.model) == dsx.gradient_norms(twin.engine.optimizer) == norms
    assert not sent.collectives
    assert dsx.gradient_norms(twin.model.layers[1].linear)["bias"] == norms["layers.1.linear.bias"]
    twin.engine.save_checkpoint(tmp_path)
    twin.engine.load_checkpoint(tmp_path)
    assert dsx.gradient_norms(twin.engine) == {}
    with raises_everywhere(dsx.ConfigError, "has no zero_optimization.deepspeed_ext block"):
        dsx.gradient_norms(initialize(build(), make_config(None)))


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_a_skipped_step_shows_which_tensor_overflowed():
    engine = initialize(build(), make_config({"trainable": ["head.bias", "gain"]}, **FP16))
    engine.module.head.bias.register_hook(lambda gradient: gradient * math.inf if dist.get_rank() else gradient)
    train_step(engine)
    assert engine.skipped_steps == 1
    assert {name: math.isfinite(norm) for name, norm in dsx.gradient_norms(engine).items()} == {
        "gain": True,
        "head.bias": False,
    }


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_a_step_makes_as_many_reductions_for_all_tensors_as_for_one():
    def reductions(selection):
        engine = initialize(build(), make_config({"trainable": selection}))
        engine.backward(engine(own_batch(engine.module)))
        with Traffic() as sent:
            engine.step()
        (norms,) = (collective.bytes for collective in sent.collectives if collective.dtype == torch.float64)
        assert norms <= 8 * (len(dsx.gradient_norms(engine)) + 2)
        return len(sent.collectives) - len(sent.gathers)

    assert reductions(["*"]) == reductions(["gain"]) == 3  # the flags, the norms, and the outcome


@pytest.mark.ranks(2)
def test_the_monitor_gets_them_with_the_share_and_each_switch(tmp_path):
    def logged(name):
        with open(tmp_path / "job" / f"Train_{name}.csv") as file:
            return [(int(samples), float(value)) for samples, value in list(csv.reader(file))[1:]]

    monitor = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}}
    twin, expected = Twin(["head.bias"], gradient_accumulation_steps=2, **monitor), []
    for step, selection in enumerate([["head.bias"], ["head.bias", "embed[:2]"], None, ["head.bias"]], 1):
        if selection is None:
            twin.overflow()
            continue
        twin.select(selection)
        twin.train()
        expected.append((16 * step, dsx.gradient_norms(twin.engine)["head.bias"]))
    dist.barrier()
    total = dsx.num_parameters(twin.model)
    assert logged("GradientNorm_head.bias") == expected and len(logged("GradientNorm_embed.weight")) == 1
    assert logged("Trainable_share") == [(16, 13 / total), (32, 27 / total), (48, 27 / total), (64, 13 / total)]
    assert logged("Trainable_elements") == [(0, 13), (16, 27), (48, 13)]


@pytest.mark.ranks(2)
def test_many_tensors_take_turns_at_the_monitor_whatever_the_schedule(tmp_path):
    model = build()
    model.layers.extend(build(Block) for _ in range(24))
    schedule = {"type": "badam", "every": 1, "order": "ascending", "blocks": [["layers"], ["head"]]}
    monitor = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}}
    engine = initialize(model, make_config({"schedule": schedule}, **monitor))
    for step in range(4):
        train_step(engine, step)
    dist.barrier()
    logs = {path.stem: path.read_text().splitlines()[1:] for path in tmp_path.glob("job/Train_GradientNorm_*")}
    trained = [name for name, _ in model.named_parameters() if name.startswith(("layers", "head"))]
    assert logs.keys() == {f"Train_GradientNorm_{name}" for name in trained} and len(trained) == 110
    samples = Counter(int(line.split(",")[0]) for lines in logs.values() for line in lines)
    assert samples == {8: 100, 16: 2, 24: 100, 32: 2}
