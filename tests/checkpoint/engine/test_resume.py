"""A resumed run equals an unbroken one: bit for bit on the same ranks, and as PyTorch would have it on others."""

import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import load_file
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint import read_state_dict
from deepspeed_ext.checkpoint.storage import files
from deepspeed_ext.cli import main
from tests.support.engines import (
    BF16,
    FP16,
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    adamw,
    our_warnings,
    raises_everywhere,
    trainable_names,
)
from tests.support.models import build
from tests.support.runs import (
    STEPS,
    SWITCHES,
    Counting,
    advance,
    assert_identical,
    batch,
    edit,
    host_weights,
    local_state,
    on_first_rank,
    start,
    step,
    unsharded_weights,
)
from tests.support.twin import TIGHT

pytestmark = pytest.mark.every_stage

NODE_LOCAL = {"checkpoint": {"use_node_local_storage": True}}


def sgd(groups):
    return torch.optim.SGD(groups, lr=0.05, momentum=0.9, weight_decay=0.1)


nadam = partial(adamw, cls=torch.optim.NAdam)


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_a_save_at_any_step_resumes_bit_for_bit(tmp_path):
    unbroken, states = start(SWITCHES[0][0], **BF16), []

    def save():
        assert unbroken.save_checkpoint(tmp_path) is True
        states.append(local_state(unbroken))

    advance(unbroken, STEPS, save)
    resumed = start(seed=1, **BF16)
    step(resumed)
    for number in range(STEPS):
        path, client_state = resumed.load_checkpoint(tmp_path, f"global_step{number}")
        assert (path, client_state) == (str(tmp_path / f"global_step{number}" / "manifest.json"), {})
        assert_identical(local_state(resumed), states[number])
        advance(resumed, number + 1)
        assert_identical(local_state(resumed), states[number + 1])
    assert (tmp_path / "latest").read_text() == f"global_step{STEPS}"


MODES = {
    "fp32, tied": {"make": partial(Counting, tied=True), "optimizer": nadam},
    "fp16": {**FP16, "gradient_accumulation_steps": 2, "gradient_clipping": 0.3},
    "offload": {
        **BF16,
        "optimizer": sgd,
        "zero": OFFLOAD_OPTIMIZER | OFFLOAD_PARAM,
        "zero_force_ds_cpu_optimizer": False,
    },
    "persistent": {**BF16, "zero": {"stage3_param_persistence_threshold": 50}},
    "hpZ": {**BF16, "zero": {"zero_hpz_partition_size": 2}},
}


@pytest.mark.every_stage(1, mode="fp16")
@pytest.mark.every_stage(2, mode="offload")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", MODES)
def test_resume_in_each_mode(tmp_path, mode):
    unbroken = start(SWITCHES[0][0], **MODES[mode])
    advance(unbroken, 3)
    unbroken.save_checkpoint(tmp_path)
    advance(unbroken, 5)
    resumed = start(seed=1, **MODES[mode])
    with torch.no_grad():
        resumed(batch(0))  # leaves gathered copies of the weights that the load replaces
    resumed.load_checkpoint(tmp_path)
    advance(resumed, 5)
    assert_identical(local_state(resumed), local_state(unbroken))


def run_part(directory, until, resume, optimizer=adamw, zero=()):
    engine = start(["head"] if resume else SWITCHES[0][0], seed=int(resume), optimizer=optimizer, zero=zero)
    if resume:
        engine.load_checkpoint(directory)
    advance(engine, until)
    engine.save_checkpoint(directory)
    return {name: tensor.numpy() for name, tensor in host_weights(engine).items()}


def as_tensors(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


@pytest.mark.every_stage(2, optimizer=adamw)
@pytest.mark.parametrize("optimizer", [adamw, nadam], ids=["AdamW", "NAdam"])
def test_resume_on_two_three_one_and_two_ranks(launch, tmp_path, optimizer):
    for index, (size, until) in enumerate([(2, 2), (3, 4), (1, 5), (2, STEPS)]):
        result, *_ = launch(size, run_part, directory=tmp_path, until=until, resume=index > 0, optimizer=optimizer)
        assert_close(as_tensors(result), unsharded_weights(until, optimizer), **TIGHT)


def test_a_run_can_move_between_the_adams(launch, tmp_path):
    parts = [(adamw, ()), (partial(adamw, cls=DeepSpeedCPUAdam), OFFLOAD_OPTIMIZER)]
    parts += [(partial(adamw, cls=FusedAdam), ()), (partial(adamw, cls=partial(torch.optim.AdamW, fused=True)), ())]
    for until, (optimizer, zero) in enumerate(parts, start=2):
        arguments = {"until": until, "resume": until > 2, "optimizer": optimizer, "zero": zero}
        result, *_ = launch(2, run_part, directory=tmp_path, **arguments)
    assert_close(as_tensors(result), unsharded_weights(until), **TIGHT)


class Wide(torch.nn.Module):
    """Its arrays take many blocks, and its rows many runs."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(50_001, 129)

    def forward(self, tokens):
        return self.embed(tokens * 3_847).float().square().mean()


def save_wide(directory):
    engine = start({"embed.weight": slice(1, None, 2)}, make=Wide)
    step(engine)
    engine.save_checkpoint(directory)
    state = [engine.optimizer.get_full_hp_param(engine.module.embed.weight, key) for key in (None, "exp_avg")]
    on_first_rank(lambda: torch.save([tensor.cpu() for tensor in state], directory / "expected.pt"))


def load_wide(directory):
    engine = start(["embed"], seed=1, make=Wide)
    read, read_into = [], files.read_into
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "read_into", lambda *args: read.append(len(args[2])) or read_into(*args))
        engine.load_checkpoint(directory)
    master, moment = torch.load(directory / "expected.pt")
    assert_identical(host_weights(engine)["embed.weight"], master)
    assert_identical(safe_get_full_optimizer_state(engine.module.embed.weight, "exp_avg").cpu(), moment)
    return sum(read)


@pytest.mark.every_stage(1)
def test_each_rank_reads_only_its_part(launch, tmp_path):
    launch(2, save_wide, directory=tmp_path)
    # Frozen and trainable weights, master and two moments, each of half the rows, and each read twice.
    whole = 2 * 5 * 4 * 129 * 50_001 // 2
    assert all(whole / 3 * 0.99 < read < whole / 2 for read in launch(3, load_wide, directory=tmp_path))
    assert_identical(read_state_dict(tmp_path)["embed.weight"], torch.load(tmp_path / "expected.pt")[0])


@pytest.mark.ranks(2)
def test_each_rank_gets_its_own_client_state_back(tmp_path):
    rank = dist.get_rank()
    state = {"rank": rank, "torch": torch.get_rng_state() + rank, "python": random.getstate(), 3: (None, b"x")}
    engine = start()
    engine.save_checkpoint(tmp_path, 7, client_state={**state, "numpy": np.random.get_state()}, save_latest=False)
    assert engine.load_checkpoint(tmp_path) == (None, None)
    _, loaded = engine.load_checkpoint(tmp_path, 7)
    np.testing.assert_equal(loaded.pop("numpy"), np.random.get_state())
    assert_identical(loaded, state)


@pytest.mark.ranks(2)
def test_flags_and_row_restrictions_come_back(tmp_path):
    engine = start(["embed.weight[10:]", "head"])
    step(engine)
    engine.module.embed.requires_grad_(False)
    engine.module.gain.requires_grad_(True)  # as a callback would, just before the save
    engine.save_checkpoint(tmp_path, "flipped")
    engine(batch(0))  # with a forward waiting for its backward, a freeze waits too
    engine.module.head.requires_grad_(False)
    engine.save_checkpoint(tmp_path, "waiting")

    resumed = start(["layers"], seed=1)
    resumed.load_checkpoint(tmp_path, "flipped")
    resumed.optimizer.refresh_trainable()
    assert trainable_names(resumed) == ["gain", "head.weight", "head.bias"]
    resumed.load_checkpoint(tmp_path, "waiting")
    resumed.module.embed.requires_grad_(True)
    change = resumed.optimizer.refresh_trainable()
    assert (change.resumed, change.left) == (("embed.weight[10:13]",), ("head.weight", "head.bias"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ({"trainable": ["layers.1"]}, ["layers.1", "gain"]),
        ({"trainable": ["layers.1.norm", "layers.1.linear"]}, ["layers.1", "gain"]),
        ({"trainable": ["layers.1.linear[2:5]", "layers.2"]}, ["layers.1.linear[2:5]", "layers.2"]),
        ({"unfrozen_parameters": ["layers.1.norm", "head"]}, ["layers.1.norm", "head"]),
        ({}, ["*"]),
    ],
    ids=["unchanged", "reworded", "trainable", "unfrozen_parameters", "removed"],
)
def test_the_saved_set_goes_on_unless_the_config_has_changed(tmp_path, block, expected):
    unbroken = start(None, block={"trainable": ["layers.1"]})
    step(unbroken)
    dsx.set_trainable(unbroken, ["layers.1", "gain"])
    unbroken.save_checkpoint(tmp_path)
    dsx.set_trainable(unbroken, expected)
    resumed = start(None, seed=1, block=block)
    with our_warnings() as messages:
        resumed.load_checkpoint(tmp_path)
    for engine in (unbroken, resumed):
        step(engine)
    assert_identical(local_state(resumed), local_state(unbroken))
    assert not messages


@pytest.mark.ranks(1)
def test_the_same_patterns_are_no_change_though_they_now_match_more(tmp_path):
    def grown():
        model = Counting()
        model.layers[1].extra = torch.nn.Linear(2, 2)
        return model

    saved = start(None, block={"trainable": ["layers.1"]})
    saved.module.layers[1].extra = torch.nn.Linear(2, 2)
    dsx.set_trainable(saved, ["gain"])
    saved.save_checkpoint(tmp_path)
    resumed = start(None, make=grown, block={"trainable": ["layers.1"]})
    resumed.load_checkpoint(tmp_path)
    assert trainable_names(resumed) == ["gain"]


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_weights_that_are_swapped_around_a_save_leave_the_run_as_it_was(tmp_path):
    names = ["layers.1.linear.weight", "embed.weight"]
    swapped, unbroken = (start([names[0], "embed.weight[3:9]"], **BF16) for _ in range(2))
    for engine in (swapped, unbroken):
        step(engine, 2)
    live = host_weights(swapped)
    for name in names:
        edit(swapped, name, lambda weight: weight[4:].mul_(0.5))
    averaged = host_weights(swapped)
    swapped.save_checkpoint(tmp_path)
    swapped.optimizer.state_dict()
    for name in names:
        edit(swapped, name, lambda weight, name=name: weight.copy_(live[name]))
    precise = safe_get_full_fp32_param(unbroken.module.embed.weight).cpu()
    for engine in (swapped, unbroken):
        step(engine)
    assert_identical(local_state(swapped), local_state(unbroken))

    unbroken.load_checkpoint(tmp_path)
    assert_identical(host_weights(unbroken), averaged)
    precise[4:] = averaged["embed.weight"][4:]
    assert_identical(safe_get_full_fp32_param(unbroken.module.embed.weight).cpu(), precise)


class WithEmptyTensors(Counting):
    def __init__(self):
        super().__init__()
        self.empty = torch.nn.ParameterList(torch.zeros(shape) for shape in [(0,), (0, 7), (7, 0), (2, 0, 3)])
        self.register_buffer("nothing", torch.zeros(0, 3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("exclude", [False, True])
def test_tensors_with_no_elements_are_saved_resumed_and_exported(tmp_path, exclude):
    unbroken, resumed = (start(["layers.1"], make=WithEmptyTensors) for _ in range(2))
    unbroken.save_checkpoint(tmp_path / "run", "base")
    step(unbroken)
    unbroken.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=exclude)
    resumed.load_checkpoint(tmp_path / "run")
    resumed.optimizer.load_state_dict(unbroken.optimizer.state_dict())
    for engine in (unbroken, resumed):
        step(engine)
    assert_identical(local_state(resumed), local_state(unbroken))

    def read():
        run, base, out = (str(tmp_path / name) for name in ("run", "base", "out"))
        assert main(["export", run, base, "--tag", "base"]) == main(["export", run, out, "--base", base]) == 0
        shapes = {name: value.shape for name, value in WithEmptyTensors().state_dict().items() if name[0] != "_"}
        for state in (read_state_dict(run, base=base), load_file(tmp_path / "out" / "model.safetensors")):
            assert {name: value.shape for name, value in state.items()} == shapes
        dsx.checkpoint.load_state_dict_from_zero_checkpoint(build(WithEmptyTensors), run)

    on_first_rank(read)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("flag", [{"load_module_only": True}, {"load_optimizer_states": False}], ids=str)
def test_a_load_without_optimizer_state_keeps_the_engines_set(tmp_path, flag):
    saved = start(["layers.1", "embed.weight[5:9]"], **BF16)
    step(saved, 2)
    saved.save_checkpoint(tmp_path)
    engine = start(["layers.0", "embed.weight[7:]"], seed=1, **BF16)
    step(engine)
    dsx.set_trainable(engine, ["layers.2", "embed.weight[7:]"], on_freeze="offload")
    before = local_state(engine)
    engine.load_checkpoint(tmp_path, **flag)

    after, expected = local_state(engine), local_state(saved)
    for key in ("shards", "other"):
        assert_identical(after[key], expected[key])
    for key in ("flags", "trainable", "groups"):
        assert_identical(after[key], before[key])
    for key in ("counters", "scheduler"):
        assert_identical(after[key], (before if "load_module_only" in flag else expected)[key])
    # Masters have the saved low bits where there were any, and are otherwise the loaded weights.
    dsx.set_trainable(engine, ["layers.0", "layers.2", "embed.weight[7:]"])
    precise = read_state_dict(tmp_path, dtype=torch.float32)
    assert not torch.equal(precise["embed.weight"][7:9], precise["embed.weight"][7:9].bfloat16().float())
    for name, rows in (("embed.weight", slice(7, None)), ("layers.0.linear.bias", ...), ("layers.2.norm.bias", ...)):
        assert_identical(safe_get_full_fp32_param(engine.module.get_parameter(name)).cpu()[rows], precise[name][rows])


@pytest.mark.ranks(2)
def test_the_scheduler_and_the_module_can_be_loaded_differently(tmp_path):
    saved = start()
    step(saved, 2)
    saved.save_checkpoint(tmp_path)
    engine, seen = start(seed=1), []
    engine.load_checkpoint(
        tmp_path, load_lr_scheduler_states=False, custom_load_fn=lambda src, dst: seen.append(dst.load_state_dict(src))
    )
    assert len(seen) == 1 and engine.lr_scheduler.last_epoch == 0
    assert_identical(local_state(engine) | {"scheduler": None}, local_state(saved) | {"scheduler": None})


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_a_run_can_change_its_precision(tmp_path):
    saved = start(["layers.1", "embed.weight[5:9]"], **BF16)
    step(saved, 2)
    edit(saved, "embed.weight", lambda weight: weight[6].fill_(0.25))
    saved.save_checkpoint(tmp_path)
    for dtype, options in (torch.float32, {}), (torch.float16, FP16):
        engine = start(seed=1, **options)
        engine.load_checkpoint(tmp_path)
        expected = read_state_dict(tmp_path, dtype=dtype)
        assert_identical(host_weights(engine), {name: expected[name] for name in host_weights(saved)})
    assert expected["embed.weight"][6].tolist() == [0.25] * 7


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
def test_an_open_window_is_not_loaded_into(tmp_path):
    engine = start(gradient_accumulation_steps=2)
    step(engine)
    engine.save_checkpoint(tmp_path)
    engine.backward(engine(batch(0)))
    engine.step()
    with raises_everywhere(dsx.SwitchError, "cannot load a checkpoint in the middle"):
        engine.load_checkpoint(tmp_path)
    engine.optimizer.zero_grad()
    engine.load_checkpoint(tmp_path)
    assert (engine.global_steps, engine.micro_steps) == (1, 2)


class Blockwise(torch.optim.Optimizer):
    """Keeps a scale for each block of a shard, as 8-bit optimizers do."""

    elementwise_update = True

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                blocks = torch.nn.functional.pad(param.grad, (0, -len(param) % 2)).view(-1, 2)
                scale = self.state[param].get("scale", 1) + blocks.abs().amax(1, keepdim=True)
                self.state[param]["scale"] = scale
                param.sub_((blocks / scale).flatten()[: len(param)], alpha=group["lr"])


def resume_blockwise(directory):
    engine = start(["gain"], seed=1, optimizer=Blockwise)
    if dist.get_world_size() == 3:
        with raises_everywhere(dsx.CheckpointError, "not laid out by element, so it fits only the 2 shards"):
            engine.load_checkpoint(directory)
        return
    unbroken = start(["embed", "gain"], optimizer=Blockwise)
    step(unbroken)
    unbroken.save_checkpoint(directory)
    engine.load_checkpoint(directory)
    for each in (unbroken, engine):
        step(each)
    assert_identical(local_state(engine), local_state(unbroken))


@pytest.mark.stages(3, 2)
def test_state_of_other_shapes_resumes_on_the_same_ranks_only(launch, tmp_path):
    for size in (2, 3):
        launch(size, resume_blockwise, directory=tmp_path)


@pytest.mark.ranks(2)
def test_the_folder_of_a_tag_can_be_moved_and_loaded(tmp_path):
    saved = start()
    step(saved)
    saved.save_checkpoint(tmp_path / "run", "phase/one")
    on_first_rank(lambda: shutil.move(tmp_path / "run" / "phase" / "one", tmp_path / "best"))
    engine = start(seed=1)
    engine.load_checkpoint(tmp_path / "best")
    assert_identical(local_state(engine), local_state(saved))
