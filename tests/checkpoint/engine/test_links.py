"""Frozen weights are stored in the model's dtype, and only when their content is new."""

import errno
import itertools
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint import read_state_dict
from deepspeed_ext.checkpoint.storage.audit import find_damage
from deepspeed_ext.checkpoint.storage.reader import Reader
from tests.support.engines import BF16, device, initialize, make_config, raises_everywhere, stored_weights
from tests.support.models import build
from tests.support.runs import (
    assert_identical,
    edit,
    file_of,
    flip_byte_of,
    host_weights,
    local_state,
    on_first_rank,
    start,
    step,
)

pytestmark = pytest.mark.every_stage


def stored(directory, new_only=False):
    """This rank's arrays, as the safetensors library reads them; or those in files that no other checkpoint has."""
    paths = Reader.open(directory).folder(dist.get_rank()).glob("*.safetensors")
    chosen = [path for path in paths if not new_only or path.stat().st_nlink == 1]
    return {key: tensor for path in chosen for key, tensor in load_file(path).items()}


def written(engine, directory):
    """The modules of whose tensors a save writes anything on this rank."""
    engine.save_checkpoint(directory)
    names = [key.split("/")[2] for key in stored(directory, new_only=True) if not key.startswith("buffer")]
    return sorted({".".join(name.split(".")[: 2 if name.startswith("layers") else 1]) for name in names})


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_only_what_changed_is_written_again(tmp_path, stage):
    engine = start(["layers.1"], block={"on_freeze": "keep"}, **BF16)
    engine.save_checkpoint(tmp_path / "0")
    assert written(engine, tmp_path / "1") == []
    step(engine)
    assert written(engine, tmp_path / "2") == ["layers.1"]
    dsx.set_trainable(engine, ["layers.2"])
    step(engine)
    assert written(engine, tmp_path / "3") == ["layers.2"]
    step(engine)
    assert written(engine, tmp_path / "4") == ["layers.2"]  # kept state is linked too

    # An edit to the last rank's part, which no version counter sees.
    stored_weights(engine.module.head.weight)[-3] += dist.get_rank() if stage == 3 else 1
    assert written(engine, tmp_path / "5") == ["head"] * dist.get_rank()
    on_first_rank(lambda: [shutil.rmtree(tmp_path / str(number)) for number in range(5)])
    resumed = start(seed=1, **BF16)
    resumed.load_checkpoint(tmp_path / "5")
    assert_identical(local_state(resumed), local_state(engine))
    step(resumed)
    assert written(resumed, tmp_path / "6") == ["layers.2"]


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_the_frozen_rows_of_a_trainable_tensor_are_not_written_again(tmp_path):
    engine = start(["embed.weight[5:8]"], **BF16)
    for name in "ab":
        step(engine)
        engine.save_checkpoint(tmp_path / name)
    sizes = {key: len(tensor) for key, tensor in stored(tmp_path / "b", new_only=True).items() if "embed" in key}
    fields = ("weight", "master", "state.exp_avg", "state.exp_avg_sq")
    assert sizes == {f"{field}/5/embed.weight": [11, 10][dist.get_rank()] for field in fields}


@pytest.mark.ranks(2)
def test_a_damaged_file_is_not_linked(tmp_path):
    engine = start(["layers.1"])
    engine.save_checkpoint(tmp_path / "a")
    other = start(seed=1)
    other.load_checkpoint(tmp_path / "a")
    path = file_of(tmp_path / "a", "weight/0/embed.weight", dist.get_rank())
    status = path.stat()
    flip_byte_of(tmp_path / "a", "weight/0/embed.weight", dist.get_rank())
    assert "embed" in written(engine, tmp_path / "b")  # its own file, which it sees was written to
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "embed" in written(other, tmp_path / "c")  # another's file, with nothing to show but its content
    assert [find_damage(Reader.open(tmp_path / name)) for name in "bc"] == [[], []]


@pytest.mark.ranks(2)
def test_a_new_process_links_to_the_latest_checkpoint_and_copies_where_links_fail(tmp_path):
    start().save_checkpoint(tmp_path, "first")
    engine = start()
    engine.save_checkpoint(tmp_path, "second")
    assert stored(tmp_path, new_only=True) == {}

    def no_links(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "link", no_links)
        engine.save_checkpoint(tmp_path, "third")
    assert stored(tmp_path, new_only=True).keys() == stored(tmp_path / "first").keys()
    assert find_damage(Reader.open(tmp_path)) == []


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
def test_shards_are_stored_once_in_the_models_dtype(tmp_path):
    for options, narrow, dtype in [
        ({}, None, torch.float32),
        ({}, "bf16", torch.bfloat16),
        (BF16, "fp16", torch.bfloat16),
    ]:
        engine = start(["embed.weight[:2]"], block={"checkpoint": {"frozen_dtype": narrow}}, **options)
        shard = engine.module.head.weight.ds_tensor
        shard.data = torch.cat([shard, shard.new_zeros(10_000)])[: len(shard)]  # a view of a much larger storage
        engine.save_checkpoint(tmp_path)
        array = stored(tmp_path)["weight/0/head.weight"]
        assert_identical(array, shard[: [46, 45][dist.get_rank()]].to("cpu", dtype))
        assert file_of(tmp_path, "weight/0/head.weight").stat().st_size < 10_000
        assert ("master/0/embed.weight" in stored(tmp_path)) == (options is BF16 and dist.get_rank() == 0)

        expected = host_weights(engine)["embed.weight"]
        expected[2:] = expected[2:].to(dtype)
        assert_identical(read_state_dict(tmp_path)["embed.weight"], expected)
        engine.load_checkpoint(tmp_path)
        assert_identical(host_weights(engine)["embed.weight"], expected)


@pytest.mark.ranks(2)
def test_narrowing_refuses_a_value_that_would_overflow(tmp_path):
    engine = start(block={"checkpoint": {"frozen_dtype": "fp16"}})
    edit(engine, "embed.weight", lambda weight: weight[-1, -1].fill_(70_000))
    with raises_everywhere(dsx.CheckpointError, "on rank 1: embed.weight holds the value 70000, which overflows"):
        engine.save_checkpoint(tmp_path)
    assert list(tmp_path.iterdir()) == []


class Deep(torch.nn.Sequential):
    def __init__(self):
        super().__init__(*(torch.nn.Linear(64, 64, bias=False) for _ in range(80)))
        for layer in self:
            torch.nn.init.orthogonal_(layer.weight)  # or no gradient would get through


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [BF16, {}], ids=["bf16", "fp32"])
def test_twenty_switches_of_eighty_layers_keep_files_few_and_saves_small(tmp_path, options):
    block = {"schedule": {"type": "badam", "every": 1}}
    engine, new, counts = initialize(build(Deep), make_config(block, **options)), [], []
    for number in range(21):
        engine.backward(engine(torch.ones(1, 64, dtype=engine.module[0].weight.dtype, device=device())).sum())
        engine.step()
        engine.save_checkpoint(tmp_path / str(number))
        own = list(Reader.open(tmp_path / str(number)).folder(dist.get_rank()).iterdir())
        counts.append(len(own))
        new.append(sum(path.stat().st_size for path in own if path.suffix != ".json" and path.stat().st_nlink == 1))
        on_first_rank(lambda number=number: shutil.rmtree(tmp_path / str(number - 1), ignore_errors=True))
    changed = 64 * 64 // 2 * (14 if options else 12)
    assert max(counts) == 16 and 20 * changed < sum(new[1:]) <= 1.5 * 20 * changed
    assert_identical(read_state_dict(tmp_path / "20"), host_weights(engine))


@pytest.mark.stages(3, 2)
@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("narrow", [None, "bf16"])
def test_what_is_frozen_stays_on_the_device_and_any_edit_is_noticed(tmp_path, narrow):
    def wide():
        return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(3)))

    block = {"trainable": ["0.weight[::512]"], "checkpoint": {"frozen_dtype": narrow}}
    engine, tags = initialize(build(wide), make_config(block)), itertools.count()

    def copied_in_a_save():
        with CopiesToTheHost() as copies:
            engine.save_checkpoint(tmp_path, next(tags))
        expected = {name: weight.to(torch.bfloat16) for name, weight in host_weights(engine).items()}
        assert_identical(read_state_dict(tmp_path, dtype="bf16"), expected)
        return copies.nbytes / (1024**2 // 2 * (2 if narrow else 4))  # in shards

    assert copied_in_a_save() >= 3
    assert copied_in_a_save() < 0.1
    weights = stored_weights(engine.module[2].weight)
    for change in (lambda: weights[::2].neg_(), lambda: weights[5].add_(1) + weights[-5].add_(1)):
        change()
        assert 1 <= copied_in_a_save() < (4.2 if narrow else 2.1)


class CopiesToTheHost(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and result.is_cpu and any(torch.is_tensor(a) and not a.is_cpu for a in args):
            self.nbytes += result.nbytes
        return result
