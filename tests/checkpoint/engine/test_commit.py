"""A save is atomic and durable, and one that fails does so on every rank and costs nothing."""

import contextlib
import errno
import os
import resource
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint.storage.audit import find_damage
from deepspeed_ext.checkpoint.storage.commit import Commit
from deepspeed_ext.checkpoint.storage.reader import Reader
from deepspeed_ext.checkpoint.storage.writer import RankWriter
from tests.support.engines import raises_everywhere
from tests.support.file_systems import before_each_change, strict_mount
from tests.support.ranks import Pool
from tests.support.runs import assert_identical, local_state, on_first_rank, start, step

NODE_LOCAL = {"checkpoint": {"use_node_local_storage": True}}
TAG = "global_step_last"

# The rank that dies, the call before which it does, and whether an overwritten tag has the new state by then.
KILLS = {
    "begin": (0, "Commit.join", False),
    "write": (1, "RankWriter.finish", False),
    "stage": (0, "Commit.stage", False),
    "commit": (0, "Commit.commit", False),
    "tidy": (1, "Commit.tidy", True),
}


def own_directory(root, node_local):
    return root / f"node{dist.get_rank() if node_local else 0}"


def save_and_die(root, rank, call, node_local):
    engine = start(["layers.1"], **NODE_LOCAL if node_local else {})
    engine.save_checkpoint(own_directory(root, node_local), TAG)
    step(engine)
    owner_name, name = call.split(".")
    owner = {"Commit": Commit, "RankWriter": RankWriter}[owner_name]

    def die(*_):
        (root / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == rank:
        setattr(owner, name, die)
    engine.save_checkpoint(own_directory(root, node_local), TAG)


def resume_after_kill(root, steps, node_local):
    options = NODE_LOCAL if node_local else {}
    expected, engine = start(["layers.1"], **options), start(seed=1, **options)
    step(expected, steps)
    directory = own_directory(root, node_local)
    engine.load_checkpoint(directory)
    assert_identical(local_state(engine), local_state(expected))
    engine.save_checkpoint(directory, TAG)
    assert sorted(os.listdir(directory)) == [TAG, "latest", "zero_to_fp32.py", "zero_to_torch.py"]
    reader = Reader.open(directory)
    assert sorted(os.listdir(reader.path)) == ["manifest.json", "ranks"]
    assert len(os.listdir(reader.folder(dist.get_rank()))) == len(reader.index(dist.get_rank()).files) + 1


def kill(root, rank, call, node_local=False):
    with Pool(2) as pool, pytest.raises(pytest.fail.Exception):
        pool.run(save_and_die, {"root": root, "rank": rank, "call": call, "node_local": node_local})
    assert (root / "killed").exists()


@pytest.mark.weekly(storage="bucket", moment="begin")
@pytest.mark.weekly(storage="bucket", moment="write")
@pytest.mark.parametrize("moment", KILLS)
def test_a_kill_while_overwriting_a_tag_leaves_a_whole_checkpoint(launch, storage, moment):
    *where, has_new_state = KILLS[moment]
    kill(storage, *where)
    launch(2, resume_after_kill, root=storage, steps=int(has_new_state), node_local=False)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_kill_between_the_commits_of_two_nodes(launch, tmp_path, rank):
    kill(tmp_path, rank, "Commit.commit", node_local=True)
    steps = [Reader.open(tmp_path / f"node{node}").manifest.counters.global_steps for node in (0, 1)]
    assert steps == [rank, 0]
    launch(2, resume_after_kill, root=tmp_path, steps=steps[0], node_local=True)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("tag", [None, "global_step0"], ids=["new tag", "same tag"])
@pytest.mark.parametrize("renames_files", [True, False], ids=["renames", "no renames"])
def test_a_kill_before_any_change_leaves_a_checkpoint_that_the_next_save_tidies(tmp_path, tag, renames_files):
    directory, engine, copies = tmp_path / "run", start(["layers.1"]), []
    engine.save_checkpoint(directory)
    step(engine)

    def copy(*_):
        copies.append(shutil.copytree(directory, tmp_path / str(len(copies)), copy_function=shutil.copyfile))

    with pytest.MonkeyPatch.context() as patch:
        if not renames_files:
            patch.setattr(os, "replace", mock.Mock(side_effect=OSError(errno.ENOSYS, "")))
        with before_each_change(copy):
            engine.save_checkpoint(directory, tag)
    seen = []
    for left in copies:
        assert [find_damage(Reader.open(left, name)) for name in (None, "global_step0")] == [[], []]
        seen.append(Reader.open(left).manifest.counters.global_steps)
        with contextlib.nullcontext() if renames_files else strict_mount(renames_files):
            engine.save_checkpoint(left, "next")
        assert not any(left.rglob(".*")) and Reader.open(left).path.name == "next"
        assert [find_damage(Reader.open(path)) for path in left.glob("global_step*")] in ([[]], [[], []])
        for reader in map(Reader.open, left.glob("global_step*")):
            assert len(os.listdir(reader.folder(0))) == len(reader.index(0).files) + 1
    assert len(seen) > 10 and seen == sorted(seen) and set(seen) == {0, 1}


@pytest.mark.ranks(1)
def test_everything_is_on_disk_before_latest_names_it(tmp_path):
    directory, engine = tmp_path / "new" / "run", start()
    synced, fsync, replace = {}, os.fsync, os.replace

    def content(path):
        """What a sync must have covered: a file's size, or a folder's visible entries."""
        if path.is_file():
            return path.stat().st_size
        return sorted(name for name in os.listdir(path) if not name.startswith("."))

    def sync(descriptor):
        covered = content(Path(f"/proc/self/fd/{descriptor}"))
        fsync(descriptor)
        synced[os.fstat(descriptor).st_ino] = covered

    def all_synced():
        paths = [path for path in (tmp_path, *tmp_path.rglob("*")) if "/.saving-" not in str(path)]
        assert [path for path in paths if synced.get(path.stat().st_ino) != content(path)] == []
        return len(paths)

    checked = []

    def checking_replace(source, target):
        if Path(target).name == "latest":
            checked.append(all_synced())
        replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        patch.setattr(os, "replace", checking_replace)
        for _ in range(2):
            step(engine)
            engine.save_checkpoint(directory, "same")
    assert len(checked) == 2 and min(checked) > 8


@pytest.mark.ranks(2)
def test_a_full_disk_on_one_rank_raises_on_all_and_training_goes_on(tmp_path):
    engine, unbroken = start(["layers.1"]), start(["layers.1"])
    engine.save_checkpoint(tmp_path, "same")
    before = sorted(tmp_path.rglob("*"))
    step(engine)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for tag in ("same", "other"):
        with raises_everywhere(dsx.CheckpointError, r"on rank 1: cannot write .*\.safetensors: File too large"):
            try:
                resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]) if dist.get_rank() == 1 else limits)
                engine.save_checkpoint(tmp_path, tag)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert sorted(tmp_path.rglob("*")) == before
        dist.barrier()
    step(engine)
    step(unbroken, 2)
    engine.save_checkpoint(tmp_path, "same")
    engine.load_checkpoint(tmp_path)
    assert_identical(local_state(engine), local_state(unbroken))


@pytest.mark.ranks(2)
def test_bad_requests_raise_on_every_rank_and_write_nothing(tmp_path):
    engine, rank = start(**NODE_LOCAL), dist.get_rank()
    on_first_rank((tmp_path / "file").touch)
    cyclic = []
    cyclic.append(cyclic)
    directory = tmp_path / "run"
    for match, arguments in [
        ("on rank 1: cannot create .*file", {"save_dir": tmp_path / "file" / "run" if rank else directory}),
        ("save_dir is the path of a folder", {"save_dir": ""}),
        ("a tag names a folder inside", {"tag": "../elsewhere"}),
        ("a tag names a folder inside", {"tag": str(tmp_path / "elsewhere")}),
        ("'latest' is reserved", {"tag": "latest"}),
        ("the tag .*rank 0: a; rank 1: b", {"tag": "ab"[rank]}),
        ("exclude_frozen_parameters", {"exclude_frozen_parameters": rank}),
        (r"on rank 1: client_state\['a'\]\[0\] is a builtins.object", {"client_state": {"a": [object()][:rank]}}),
        ("contains itself", {"client_state": {"a": cyclic}}),
        ("partitioned tensor", {"client_state": {"a": engine.module.gain}}),
        ("client_state is a dict", {"client_state": [1]}),
    ]:
        with raises_everywhere((dsx.CheckpointError, dsx.RankMismatchError), match):
            engine.save_checkpoint(**{"save_dir": directory, **arguments})
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "run"]
    step(engine)


@pytest.mark.ranks(2)
def test_a_save_over_a_tag_keeps_other_files_and_other_checkpoints(tmp_path):
    engine = start()
    engine.save_checkpoint(tmp_path, "best")
    on_first_rank(lambda: shutil.copytree(tmp_path / "best", tmp_path / "copy", copy_function=os.link))
    on_first_rank(lambda: (tmp_path / "best" / "data-notes").mkdir())
    before = local_state(engine)
    step(engine)
    engine.save_checkpoint(tmp_path, "best")
    assert (tmp_path / "best" / "data-notes").exists()
    engine.load_checkpoint(tmp_path, "copy")
    assert_identical(local_state(engine), before)
