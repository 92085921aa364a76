"""Saves on buckets, on NFS, on disks that nodes do not share, and beside other saves."""

import errno
import os
import shutil
import signal
import socket
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint.engine import save
from deepspeed_ext.checkpoint.storage import files
from deepspeed_ext.checkpoint.storage.audit import find_damage
from deepspeed_ext.checkpoint.storage.commit import Commit
from deepspeed_ext.checkpoint.storage.reader import Reader
from tests.support.engines import initialize, make_config, raises_everywhere
from tests.support.file_systems import before_each_change, nfs_client, strict_mount
from tests.support.models import build
from tests.support.runs import Counting, assert_identical, local_state, on_first_rank, start, step

NODE_LOCAL = {"checkpoint": {"use_node_local_storage": True}}
TOP_LEVEL = ["latest", "zero_to_fp32.py", "zero_to_torch.py"]
renames = pytest.mark.parametrize("renames_files", [True, False], ids=["gcsfuse", "mountpoint"])


def assert_resumes(engine, directory, **options):
    resumed = start(seed=1, **options)
    resumed.load_checkpoint(directory)
    assert_identical(local_state(resumed), local_state(engine))


def assert_tidy(directory, tag):
    reader = Reader.open(directory, tag)
    needed = {reader.path / "manifest.json"}
    for rank in range(reader.manifest.world_size):
        needed |= {reader.index_path(rank), *(reader.folder(rank) / name for name in reader.index(rank).files)}
    assert {path for path in reader.path.rglob("*") if path.is_file()} == needed
    assert sorted(os.listdir(directory)) == sorted([tag, *TOP_LEVEL]) and find_damage(reader) == []


def as_trainer_saves(root):
    """Twice into each folder, of which it keeps the newest alone."""
    engine = start(["layers.1"])
    for number in range(3):
        step(engine)
        for _ in range(2):
            engine.save_checkpoint(root / f"checkpoint-{number}", "tag")
        on_first_rank(lambda number=number: shutil.rmtree(root / f"checkpoint-{number - 1}", ignore_errors=True))
    assert_resumes(engine, root / "checkpoint-2")
    assert_tidy(root / "checkpoint-2", "tag")


@pytest.mark.ranks(2)
def test_a_bucket(bucket):
    as_trainer_saves(bucket)


@renames
@pytest.mark.ranks(2)
def test_a_mount_without_links_modes_or_renames(tmp_path, renames_files):
    with strict_mount(renames_files):
        as_trainer_saves(tmp_path)


@renames
@pytest.mark.ranks(2)
def test_an_error_at_any_point_on_any_rank_leaves_a_checkpoint(tmp_path, renames_files):
    engine, steps = start(["layers.1"]), set()

    def fail(_name, path):
        if (countdown := remaining.pop()) == 0 and dist.get_rank() == rank:
            failed.append(path)
            remaining.append(-1)
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
        remaining.append(countdown - 1)

    with strict_mount(renames_files):
        engine.save_checkpoint(tmp_path, "tag")
        for rank in range(2):
            for nth in range(100):
                before, remaining, failed, raised = engine.global_steps, [nth], [], [None, None]
                step(engine)
                try:
                    with before_each_change(fail):
                        engine.save_checkpoint(tmp_path, "tag")
                    outcome = None
                except dsx.CheckpointError as error:
                    outcome = str(error)
                dist.all_gather_object(raised, (outcome, bool(failed)))
                assert raised[0][0] == raised[1][0]
                reader = Reader.open(tmp_path)
                assert find_damage(reader) == []
                steps.add((outcome is None, reader.manifest.counters.global_steps - before))
                dist.barrier()
                engine.save_checkpoint(tmp_path, "tag")
                assert_tidy(tmp_path, "tag")
                dist.barrier()
                if not raised[rank][1]:
                    break
    # A save that has returned has taken effect. One that has raised may have, if only `latest` was left to write.
    assert steps == {(True, 1), (False, 0), (False, 1)}


@contextmanager
def folders_vanish_when_empty(root):
    """As on a bucket that has no objects for its folders."""
    unlink = os.unlink

    def unlink_and_prune(path):
        unlink(path)
        with suppress(OSError):
            for folder in takewhile(lambda folder: folder != root, Path(path).parents):
                folder.rmdir()

    with mock.patch.object(os, "unlink", unlink_and_prune):
        yield


@pytest.mark.every_stage
@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{}, NODE_LOCAL], ids=["shared", "node-local"])
def test_a_save_after_a_killed_one_where_empty_folders_vanish(tmp_path, options):
    engine, directory = start(["layers.1"], **options), tmp_path / "run"
    with (
        mock.patch.object(Commit, "stage", side_effect=OSError),
        mock.patch.object(Commit, "abandon"),
        pytest.raises(dsx.DeepSpeedExtError),
    ):
        engine.save_checkpoint(directory, "tag")
    assert any(directory.rglob("*.safetensors"))
    step(engine)
    with folders_vanish_when_empty(tmp_path):
        engine.save_checkpoint(directory, "tag")
    assert_resumes(engine, directory, **options)
    assert_tidy(directory, "tag")


@contextmanager
def before_change(nth, action):
    """Yields a list that gets the result of ``action()``, and stays empty if there are too few changes."""
    changes, results = count(), []

    def act_once(*_):
        if next(changes) == nth:
            results.append(action())

    with before_each_change(act_once):
        yield results


@pytest.mark.ranks(1)
@pytest.mark.parametrize("other_tag", ["tag", "other"])
def test_another_job_that_saves_at_any_point_of_a_save(tmp_path, other_tag):
    ours, theirs, outcomes = start(["layers.1"]), start(["layers.1"]), Counter()

    def intrude():
        with mock.patch.object(save, "_saving_threads", set()):  # as in another process
            theirs.save_checkpoint(directory, other_tag)

    step(theirs, 2)
    for nth in range(100):
        directory = tmp_path / str(nth)
        ours.save_checkpoint(directory, "tag")
        step(ours)
        try:
            with before_change(nth, intrude) as intruded:
                ours.save_checkpoint(directory, "tag")
            outcomes["saved"] += 1
        except dsx.CheckpointError:
            outcomes["cancelled"] += 1
        assert [find_damage(Reader.open(directory, tag)) for tag in (None, "tag")] == [[], []]
        if not intruded:
            break
        assert find_damage(Reader.open(directory, other_tag)) == []
    assert outcomes["saved"] > 3 and outcomes["cancelled"] > 3


@pytest.mark.ranks(1)
def test_another_job_that_begins_at_any_point_of_a_save_and_deletes_after_it(tmp_path):
    """The save still finds all its files, so only its marker can tell it that they are about to go."""
    engine, outcomes = start(["layers.1"]), Counter()
    for nth in range(100):
        directory = tmp_path / str(nth)
        engine.save_checkpoint(directory, "old")
        step(engine)
        with files.Syncs() as syncs:
            theirs, saved = Commit(directory, "other", 0, 1, syncs), ["old"]
            with suppress(dsx.CheckpointError), before_change(nth, theirs.begin) as surveys:
                engine.save_checkpoint(directory, "new")
                saved.append("new")
            if not surveys:
                break
            theirs.join(surveys[0], node_local=False)
        outcomes[saved[-1]] += 1
        assert all(find_damage(Reader.open(directory, tag)) == [] for tag in (None, *saved))
    assert outcomes["old"] > 3 and outcomes["new"] > 3


@pytest.mark.ranks(2)
def test_a_stale_or_garbled_marker_costs_no_checkpoint(tmp_path):
    """A copy that never deletes, as by rsync, keeps the marker of a save whose files the next one has kept."""
    engine = start(["layers.1"])
    engine.save_checkpoint(tmp_path, "best")
    token = Reader.open(tmp_path).manifest.save
    step(engine)
    engine.save_checkpoint(tmp_path, "best")
    on_first_rank(lambda: (tmp_path / f".saving-{token}").write_text("best"))
    on_first_rank(lambda: (tmp_path / f".saving-{0:016x}").write_text("\0\0"))
    engine.save_checkpoint(tmp_path, "last")
    assert find_damage(Reader.open(tmp_path, "best")) == [] and not any(tmp_path.glob(".*"))


@pytest.mark.ranks(2)
def test_a_save_from_a_signal_handler_inside_a_save_is_refused(tmp_path):
    engine, refusals = start(["layers.1"]), []

    def handler(*_):
        with pytest.raises(dsx.CheckpointError, match="inside another save") as caught:
            engine.save_checkpoint(tmp_path, "tag")
        refusals.append(caught.value)

    engine.save_checkpoint(tmp_path, "tag")
    step(engine)
    before = signal.signal(signal.SIGUSR2, handler)
    with before_each_change(lambda *_: signal.raise_signal(signal.SIGUSR2)):
        engine.save_checkpoint(tmp_path, "tag")
    signal.signal(signal.SIGUSR2, before)
    assert len(refusals) > 5
    assert_resumes(engine, tmp_path)


@pytest.mark.ranks(2)
def test_a_second_save_of_a_tag_writes_and_links_no_array(tmp_path):
    engine, made = start(["layers.1"]), []
    step(engine)
    engine.save_checkpoint(tmp_path)
    with before_each_change(lambda name, path: made.append(path.name) if name in ("open", "link") else None):
        engine.save_checkpoint(tmp_path, client_state={"epoch": 1})
    assert made and not [name for name in made if name.endswith(".safetensors")]
    assert start(seed=1).load_checkpoint(tmp_path)[1] == {"epoch": 1}


def deletions_in_a_save(directory):
    engine, deleted = start(["layers.1"]), []
    step(engine)
    with before_each_change(lambda name, path: deleted.append(path) if name == "unlink" else None):
        engine.save_checkpoint(directory, "tag")
    return sorted({path.parent.name for path in deleted if path.parent.name.startswith("rank-")})


def test_the_ranks_share_the_deleting_also_of_what_a_larger_job_has_left(launch, tmp_path):
    launch(3, deletions_in_a_save, directory=tmp_path)
    assert launch(2, deletions_in_a_save, directory=tmp_path) == [["rank-00000", "rank-00002"], ["rank-00001"]]
    assert_tidy(tmp_path, "tag")


@pytest.mark.ranks(2)
def test_nfs_clients_that_remember_what_was_missing(tmp_path):
    engine, directory = start(["layers.1"]), tmp_path / "run"
    with nfs_client(tmp_path) as missing:
        for tag in ("first", "second"):
            # As a script does that looks whether there is something to resume from.
            assert not (directory / tag / "manifest.json").exists() and missing
            dist.barrier()
            step(engine)
            engine.save_checkpoint(directory, tag)
            assert_resumes(engine, directory)
            evaluating = initialize(build(Counting, seed=1), make_config(None), optimizer=None)
            evaluating.load_checkpoint(directory)
            assert evaluating.global_steps == engine.global_steps


@pytest.mark.ranks(4)
def test_two_nodes_that_share_no_folder(tmp_path):
    node = dist.get_rank() // 2
    own, engine = tmp_path / f"node{node}", start(["layers.1"], **NODE_LOCAL)
    with mock.patch.object(socket, "gethostname", lambda: f"host{node}"):
        for _ in range(2):
            step(engine)
            engine.save_checkpoint(own, "tag")
        assert sorted(os.listdir(own)) == sorted(["tag", *TOP_LEVEL])
        assert sorted(os.listdir(own / "tag/ranks")) == [f"rank-0000{2 * node + n}" for n in range(2)]
        assert_resumes(engine, own, **NODE_LOCAL)

        other, message = start(seed=1, **NODE_LOCAL), "is not on this node, host0.* with rank 0 on host0.*same nodes"
        with raises_everywhere(dsx.CheckpointError, message):
            other.load_checkpoint(tmp_path / f"node{1 - node}")
        with raises_everywhere(dsx.CheckpointError, "on ranks 2, 3: this node has the checkpoint .*rank 0's node has"):
            other.load_checkpoint(own if node else tmp_path / "replaced")
        assert other.load_checkpoint(tmp_path / "new") == (None, None)

    on_first_rank(lambda: shutil.copytree(tmp_path / "node1", tmp_path / "node0", dirs_exist_ok=True))
    assert_resumes(engine, tmp_path / "node0")


@pytest.mark.ranks(2)
def test_node_local_storage_that_is_shared_after_all(tmp_path):
    engine = start(["layers.1"], **NODE_LOCAL)
    engine.save_checkpoint(tmp_path, "tag")
    assert_tidy(tmp_path, "tag")


@pytest.mark.ranks(2)
def test_folders_that_differ_without_node_local_storage(tmp_path):
    message = "on rank 1: .*node1 is not the folder that rank 0 saves to"
    with mock.patch.object(files, "PATIENCE", 0.1), raises_everywhere(dsx.CheckpointError, message):
        start().save_checkpoint(tmp_path / f"node{dist.get_rank()}")
    dist.barrier()
    assert [path.name for path in tmp_path.rglob("*")] == ["node0"]
