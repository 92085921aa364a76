"""A save is atomic and durable, and one that fails does so on every rank and costs nothing."""

import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch.distributed as dist

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint import files
from deepspeed_ext.checkpoint.audit import find_damage
from deepspeed_ext.checkpoint.directory import Staging
from deepspeed_ext.checkpoint.reader import Reader
from tests.support.engines import raises_everywhere
from tests.support.ranks import Pool, available_ranks
from tests.support.runs import assert_identical, local_state, on_first_rank, start, step

NODE_LOCAL = {"checkpoint": {"use_node_local_storage": True}}
TAG = "global_step_last"

# The rank that dies, the call before which it does, and whether an overwritten tag has the new state by then.
KILLS = {
    "claim": (0, "Staging.rank_directory", False),
    "write": (1, "files.sync_directory", False),
    "place": (0, "Staging.place", False),
    "commit": (0, "Staging.commit", False),
    "latest": (0, "files.replace", True),
    "tidy": (0, "Staging.tidy", True),
}


def own_directory(root, node_local):
    return root / f"node{dist.get_rank() if node_local else 0}"


def save_and_die(root, rank, call, node_local):
    engine = start(["layers.1"], **NODE_LOCAL if node_local else {})
    engine.save_checkpoint(own_directory(root, node_local), TAG)
    step(engine)
    owner_name, name = call.split(".")
    owner = {"Staging": Staging, "files": files}[owner_name]

    def die(*_):
        if node_local:  # when the other node has taken the step that this one never will
            dist.barrier()
        (root / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == rank:
        setattr(owner, name, die)
    elif node_local:
        original = getattr(owner, name)
        setattr(owner, name, lambda *args: (original(*args), dist.barrier()))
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
    assert len(os.listdir(directory / TAG)) == 2


def kill(root, rank, call, node_local=False):
    if available_ranks() < 2:
        pytest.skip("needs 2 GPUs")
    with Pool(2) as pool, pytest.raises(pytest.fail.Exception):
        pool.run(save_and_die, {"root": root, "rank": rank, "call": call, "node_local": node_local})
    assert (root / "killed").exists()


@pytest.mark.parametrize("moment", KILLS)
def test_a_kill_while_overwriting_a_tag_leaves_a_whole_checkpoint(launch, tmp_path, moment):
    *where, has_new_state = KILLS[moment]
    kill(tmp_path, *where)
    launch(2, resume_after_kill, root=tmp_path, steps=int(has_new_state), node_local=False)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_kill_between_the_commits_of_two_nodes(launch, tmp_path, rank):
    kill(tmp_path, rank, "Staging.commit", node_local=True)
    steps = [Reader.open(tmp_path / f"node{node}").manifest.counters.global_steps for node in (0, 1)]
    assert steps == [int(rank != 0), int(rank != 1)]
    launch(2, resume_after_kill, root=tmp_path, steps=steps[0], node_local=True)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("tag", [None, "global_step0"], ids=["new tag", "same tag"])
def test_the_directory_is_sound_before_every_change_to_it(tmp_path, tag):
    directory, engine = tmp_path / "run", start(["layers.1"])
    engine.save_checkpoint(directory)
    step(engine)
    seen = []

    def checking(original):
        def call(*args, **kwargs):
            for path in [directory, *directory.glob("global_step*")]:
                assert find_damage(Reader.open(path)) == []
            seen.append(Reader.open(directory).manifest.counters.global_steps)
            return original(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "link", "fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, checking(getattr(os, name)))
        engine.save_checkpoint(directory, tag)
    assert len(seen) > 15 and seen == sorted(seen) and set(seen) == {0, 1}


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
        fsync(descriptor)
        synced[os.fstat(descriptor).st_ino] = content(Path(f"/proc/self/fd/{descriptor}"))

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
    assert len(checked) == 2 and min(checked) > 10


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
