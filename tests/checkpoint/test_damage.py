"""A checkpoint that is damaged, or not this model's, raises on every rank, says where, and changes nothing."""

import json
import os
import re
import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint.storage.reader import Reader
from tests.support.engines import FP16, adamw, initialize, make_config, our_warnings, raises_everywhere
from tests.support.models import TwoLayers, build
from tests.support.runs import (
    Counting,
    advance,
    assert_identical,
    file_of,
    flip_byte,
    local_state,
    on_first_rank,
    start,
    step,
)


def refused(engine, directory, match, **arguments):
    before = local_state(engine)
    with raises_everywhere(dsx.CheckpointError, match):
        engine.load_checkpoint(directory, **arguments)
    assert_identical(local_state(engine), before)


def replace_by_link(path):
    outside = shutil.move(path, path.parents[4] / "outside")
    path.symlink_to(outside)


def replace_by_pipe(path):
    path.unlink()
    os.mkfifo(path)


def make_newer(path):
    path.write_text(json.dumps({"format": "deepspeed-ext-checkpoint", "version": 4, "parameters": "elsewhere"}))


def truncate(path):
    os.truncate(path, path.stat().st_size - 1)


@pytest.mark.ranks(2)
def test_damaged_files(tmp_path):
    saved, whole = start(), tmp_path / "whole"
    advance(saved, 3)
    saved.save_checkpoint(whole, "tag", client_state={"tensor": torch.arange(100)})
    engine = start(seed=1)
    step(engine)

    keys = ["weight/0/head.weight", "state.exp_avg/0/layers.1.linear.weight", "buffer/0", "value/0"]
    frozen, moment, buffers, values = (file_of(whole, key, rank=1) for key in keys)
    index, manifest = Reader.open(whole).index_path(1), whole / "tag" / "manifest.json"
    cases = [
        (frozen, os.unlink, "No such file"),
        (frozen, truncate, "bytes and should have"),
        (frozen, partial(flip_byte, position=12), "checksum of its header"),
        (frozen, replace_by_link, "symbolic link"),
        (frozen, replace_by_pipe, "not a regular file"),
        *[(path, flip_byte, "the checksum of .* does not match") for path in (frozen, moment, buffers, values)],
        (index, os.unlink, "No such file"),
        (index, partial(flip_byte, position=200), "checksum"),
        (index.parent, shutil.rmtree, "No such file"),
        (manifest, os.unlink, "No such file"),
        (manifest, truncate, "is damaged"),
        (manifest, lambda path: path.write_text(path.read_text().replace('"steps":1', '"steps":2')), "checksum"),
        (manifest, make_newer, "format version 4, and this release reads up to 3; upgrade"),
        (whole / "latest", lambda path: path.write_text("gone"), "names the tag 'gone', which does not exist"),
        (whole / "latest", lambda path: path.write_text(""), "names the tag ''"),
        (whole / "latest", lambda path: path.write_text("../whole/tag"), "does not name a checkpoint"),
    ]
    for number, (original, harm, problem) in enumerate(cases):
        copy = tmp_path / str(number)
        path = copy / original.relative_to(whole)
        if dist.get_rank() == 0:
            shutil.copytree(whole, copy)
            harm(path)
        dist.barrier()
        refused(engine, copy, f"{re.escape(str(path))}.*{problem}")
    refused(engine, whole, "there is no checkpoint at .*other", tag="other")
    engine.load_checkpoint(whole)
    assert_identical(local_state(engine), local_state(saved))


@pytest.mark.ranks(2)
def test_a_flipped_bit_in_any_array_of_a_run_with_many_saves(storage):
    saved, engine = start(), start(seed=1)
    for until in (1, 2, 3):
        advance(saved, until)
        saved.save_checkpoint(storage, "tag")
    reader = Reader.open(storage)
    last_of_each_file = {entry.file: entry for entry in reader.index(1).arrays.values()}
    assert len(last_of_each_file) > 2
    places = [(reader.folder(1) / name, entry.offset) for name, entry in last_of_each_file.items()]
    for path, position in [*places, (reader.index_path(0), 99), (reader.entry_point(0), 99)]:
        on_first_rank(partial(flip_byte, path, position))
        refused(engine, storage, f"{re.escape(str(path))} is damaged")
        on_first_rank(partial(flip_byte, path, position))
    engine.load_checkpoint(storage)
    assert_identical(local_state(engine), local_state(saved))


def changed(change):
    def make():
        model = Counting()
        change(model)
        return model

    return make


@pytest.mark.ranks(2)
def test_another_models_checkpoint(tmp_path):
    saved = start(["layers.2"])
    step(saved)
    saved.save_checkpoint(tmp_path)
    for make, match in [
        (TwoLayers, "the checkpoint lacks first.weight.*the model lacks gain"),
        (partial(Counting, tied=True), "embed.weight, head.weight are tied in the model and not in the checkpoint"),
        (changed(lambda m: setattr(m, "head", torch.nn.Linear(7, 14))), r"head.weight has the shape \[13, 7\] in the"),
        (changed(lambda m: setattr(m, "seen", torch.zeros(4))), r"seen has the shape \[40\] in the checkpoint"),
        (changed(lambda m: m.layers.pop(2)), "the model lacks layers.2.norm.weight.* there is optimizer state"),
    ]:
        refused(start(["*"], make=make), tmp_path, match, load_module_strict=False)


@pytest.mark.ranks(2)
def test_names_on_one_side_alone_need_a_load_that_is_not_strict(tmp_path):
    saved = start(["layers.0"])
    step(saved)
    saved.save_checkpoint(tmp_path)
    engine = start(seed=1, make=changed(lambda m: (m.layers.pop(2), m.register_buffer("new", torch.ones(1)))))
    lacks = "the checkpoint lacks new; the model lacks layers.2.norm.weight"
    refused(engine, tmp_path, f"{lacks}.*load_module_strict=False")
    with our_warnings() as messages:
        engine.load_checkpoint(tmp_path, load_module_strict=False)
    assert len(messages) == 1 and lacks in messages[0]
    shards = local_state(engine)["shards"]
    assert_identical(shards, {name: local_state(saved)["shards"][name] for name in shards})


@pytest.mark.ranks(2)
def test_state_that_the_engine_cannot_take(tmp_path):
    saved = start()
    with torch.no_grad():
        saved.module.embed.weight.ds_tensor[0] = 1e6 * dist.get_rank()
    saved.save_checkpoint(tmp_path)
    refused(start(**FP16), tmp_path, "on rank 1: embed.weight holds the value 1e.06, which overflows float16")
    refused(start(optimizer=partial(torch.optim.SGD, lr=0.1)), tmp_path, "is that of AdamW, and the engine has SGD")
    refused(initialize(build(Counting), make_config(), adamw), tmp_path, "has 2 param groups, and the engine 1")
    other = start(scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5))
    refused(other, tmp_path, "LambdaLR refuses the saved state.*load_lr_scheduler_states=False")
    with raises_everywhere(dsx.RankMismatchError, "load_optimizer_states"):
        other.load_checkpoint(tmp_path, load_optimizer_states=dist.get_rank() == 0)


@pytest.mark.ranks(2)
def test_weights_load_when_the_optimizers_files_are_gone(tmp_path):
    saved = start()
    step(saved)
    saved.save_checkpoint(tmp_path)
    on_first_rank(lambda: [path.unlink() for path in tmp_path.glob("*/*/*/optimizer-*")])
    engine = start(["embed"], seed=1)
    refused(engine, tmp_path, "optimizer-.*No such file")
    engine.load_checkpoint(tmp_path, load_module_only=True)
    assert_identical(local_state(engine)["shards"], local_state(saved)["shards"])
