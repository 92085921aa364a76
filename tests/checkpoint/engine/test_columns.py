"""Checkpoints of columns resume anywhere, and pay only for what trains."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint import load_state_dict_from_zero_checkpoint, read_state_dict
from deepspeed_ext.checkpoint.storage.audit import stored_bytes
from deepspeed_ext.checkpoint.storage.reader import Reader
from deepspeed_ext.cli import main
from deepspeed_ext.selection import labels
from tests.forecast.test_against_engines import files_and_new_bytes
from tests.schedules.test_schedules import bound
from tests.support.engines import BF16, adamw, raises_everywhere
from tests.support.models import VOCABULARY, WIDTH, Net, build
from tests.support.reference import Reference
from tests.support.runs import assert_identical, batch, decay, edit, group_of, host_weights, start, step, two_groups
from tests.support.twin import TIGHT

SCHEDULE = {"type": "columns", "fraction": 0.15, "every": 2, "always": ["gain"]}
CHOSEN = ["layers.0.linear.weight[:, 1,4]", "head.weight[-2:]"]
CHOSEN_ELEMENTS = 4 * WIDTH


def continue_run(directory, until, stage, exclude):
    block = {"schedule": SCHEDULE, "on_freeze": "keep"}
    engine = start(None, make=Net, block=block, zero={"stage": stage})
    engine.load_checkpoint(directory)
    step(engine, until - engine.global_steps)
    engine.save_checkpoint(directory, exclude_frozen_parameters=exclude)
    return {name: weight.tolist() for name, weight in host_weights(engine).items()}


@pytest.mark.filterwarnings("ignore:.*no checkpoint")
def test_a_run_that_moves_between_world_sizes_and_stages_equals_pytorch(launch, tmp_path):
    model, schedule = build(Net), bound(SCHEDULE)
    reference = Reference(model, adamw(two_groups()), lambda name: group_of(model.get_parameter(name)))
    scheduler = decay(reference.optimizer)
    for until, size, stage, exclude in [
        (1, 2, 3, False),
        (4, 3, 2, True),
        (7, 1, 0, False),
        (9, 3, 3, True),
        (10, 2, 1, False),
    ]:
        actual = launch(size, continue_run, directory=tmp_path, until=until, stage=stage, exclude=exclude)[0]
        for number in range(reference.steps_taken, until):
            reference.select(labels(schedule.at(number).selected), "keep")
            reference.step(reference.gradients([model(batch(number).cpu())]))
            scheduler.step()
        for name, param in model.named_parameters():
            assert_close(torch.tensor(actual[name]), param.detach(), **TIGHT)


def saved_elements(engine, directory):
    engine.save_checkpoint(directory, exclude_frozen_parameters=True)
    return sum(part.rows.numel for p in Reader.open(directory).manifest.parameters for part in p.parts)


@pytest.mark.every_stage(2)
@pytest.mark.ranks(3)
def test_a_repeat_save_writes_only_the_columns_and_their_state(tmp_path):
    engine = start(CHOSEN, make=Net, **BF16)
    for _ in range(2):
        step(engine)
        engine.save_checkpoint(tmp_path)
    small = 3 * 4  # each rank's copy of the step count
    assert 14 * CHOSEN_ELEMENTS <= files_and_new_bytes(tmp_path)[1] <= 14 * CHOSEN_ELEMENTS + small


def train_and_save(directory):
    engine = start(CHOSEN, make=Net, **BF16)
    step(engine)
    assert saved_elements(engine, directory / "first") == CHOSEN_ELEMENTS
    assert stored_bytes(Reader.open(directory / "first")) <= 14 * CHOSEN_ELEMENTS + 2 * 4
    # The columns that have trained stay in, and so do the rows of a tensor that was wholly frozen until now.
    dsx.set_trainable(engine, ["layers.0.linear.weight[:, 4,5]", "embed.weight[3]"])
    step(engine)
    assert saved_elements(engine, directory / "small") == CHOSEN_ELEMENTS + 2 * WIDTH
    engine.save_checkpoint(directory / "full")
    expected = {name: weight.float().tolist() for name, weight in host_weights(engine).items()}
    edit(engine, "head.weight", lambda weight: weight[0, 0].add_(1))
    assert saved_elements(engine, directory / "edited") == (4 + VOCABULARY) * WIDTH
    return expected


def resume_and_save(directory, expected):
    for name, seed in ("small", 0), ("full", 1):
        engine = start(["layers.0.linear.weight[:, 0]"], seed=seed, make=Net, **BF16)
        engine.load_checkpoint(directory / name)
        assert {name: weight.float().tolist() for name, weight in host_weights(engine).items()} == expected
        assert saved_elements(engine, directory / "again") == CHOSEN_ELEMENTS + 3 * WIDTH
    engine = start(CHOSEN, make=Net, **BF16)
    edit(engine, "layers.0.linear.weight", lambda weight: weight[6, 6].add_(1))
    with raises_everywhere(dsx.CheckpointError, "another base model: it leaves out layers.0.linear.weight"):
        engine.load_checkpoint(directory / "small")


@pytest.mark.every_stage(1)
def test_what_is_still_the_base_models_is_left_out_and_every_reader_completes_it(launch, tmp_path, capsys):
    expected = launch(2, train_and_save, directory=tmp_path)[0]
    launch(3, resume_and_save, directory=tmp_path, expected=expected)
    expected = {name: torch.tensor(values).bfloat16() for name, values in expected.items()}
    for name, seed in ("base", 0), ("other", 1):
        save_file(build(Net, seed).state_dict(), tmp_path / f"{name}.safetensors")
    for name in ("small", "again"):
        read = partial(read_state_dict, tmp_path / name)
        assert_identical(read(base=tmp_path / "base.safetensors"), expected)
        assert_identical(
            dict(load_state_dict_from_zero_checkpoint(build(Net).bfloat16(), tmp_path / name).state_dict()), expected
        )
        with pytest.raises(dsx.CheckpointError, match=r"leaves out the untrained rows of embed\.weight, and no base"):
            read()
        with pytest.raises(dsx.CheckpointError, match="another base model"):
            read(base=tmp_path / "other.safetensors")
    capsys.readouterr()
    assert main(["inspect", str(tmp_path / "small"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["elements"] - summary["omitted_elements"] == CHOSEN_ELEMENTS + 2 * WIDTH
    assert {entry["rows"] for entry in summary["state"]} == {"[:, 4]", "[:, 5]", "[3]"}
