"""The files themselves: the committed checkpoints, and the specification."""

import argparse
import collections
import enum
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from safetensors.torch import load_file

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint import load_state_dict_from_zero_checkpoint, read_state_dict
from deepspeed_ext.checkpoint.export.output_files import Item, write_shards
from deepspeed_ext.checkpoint.format import schema
from deepspeed_ext.checkpoint.format.fingerprint import fingerprint_text, partial_fingerprint
from deepspeed_ext.checkpoint.format.values import Encoder, decode
from deepspeed_ext.checkpoint.storage.audit import find_damage
from deepspeed_ext.checkpoint.storage.reader import Reader
from tests.checkpoint import format_1, format_2, released_run
from tests.checkpoint.format_1 import FIXTURE
from tests.support.engines import trainable_names
from tests.support.runs import assert_identical

TAG = FIXTURE / "global_step3"
EXPECTED = load_file(FIXTURE / "expected.safetensors")


@pytest.mark.ranks(1, 2, 3)
def test_format_1_loads_into_an_engine():
    engine = format_1.start()
    _, client_state = engine.load_checkpoint(FIXTURE)
    assert_identical(client_state, format_1.CLIENT_STATE)
    assert trainable_names(engine) == ["embed.weight"]
    assert (engine.global_steps, engine.get_lr(), engine.module.calls.tolist()) == (3, [0.01 / 8], [3] * 12)
    assert_identical(format_1.whole_state(engine), EXPECTED)
    format_1.step(engine)
    cohorts = engine.optimizer._job.state.store.cohorts
    assert [cohort.steps for cohort in cohorts] == [3, 3, 3]
    assert all(cohort.state.other["step"] == 3 for cohort in cohorts if cohort.master.numel())
    engine.destroy()


def test_format_1_loads_without_an_engine():
    assert find_damage(Reader.open(FIXTURE)) == []
    model = load_state_dict_from_zero_checkpoint(format_1.Model(), FIXTURE)
    for name, param in model.named_parameters():
        assert_identical(param.data, EXPECTED.get(f"master/{name}", EXPECTED[f"weight/{name}"].float()), name)
    state = read_state_dict(FIXTURE)
    assert state["head.weight"] is state["embed.weight"] and "base.weight" not in state
    assert_identical(state["embed.weight"], EXPECTED["weight/embed.weight"])


def specified_fingerprint(tensor):
    def draw(number):
        z = (number + 1) * 0x9E3779B97F4A7C15 % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31 | 1

    words = tensor.flatten().view({1: torch.int8, 2: torch.int16}.get(tensor.itemsize, torch.int32)).tolist()
    return (
        f"{sum(word * draw(2 * (i % 4096)) * draw(2 * (i // 4096) + 1) for i, word in enumerate(words)) % 2**64:016x}"
    )


@pytest.mark.parametrize(
    ("tag", "record"), [(TAG, FIXTURE), (format_2.FIXTURE / "last", released_run.FIXTURE)], ids=["1", "2"]
)
def test_the_specification_is_enough_to_read_a_checkpoint(tag, record):
    """Follows docs/checkpoint-format.md, and uses nothing of the package."""
    text = (tag / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert xxhash.xxh3_128_hexdigest(text.replace(manifest["checksum"].encode(), b"0" * 32, 1)) == manifest["checksum"]
    folders = [tag / manifest["data"] / f"rank-{rank:05d}" for rank in range(manifest["world_size"])]
    index_name = f"index-{manifest['save']}.json" if manifest["version"] > 1 else "index.json"
    indexes = [json.loads((folder / index_name).read_bytes()) for folder in folders]
    for parameter in manifest["parameters"]:
        name = parameter["names"][0]
        expected = load_file(record / "expected.safetensors")[f"weight/{name}"]
        is_left_out = tag == TAG and name.startswith("base")
        assert parameter["fingerprint"] == (specified_fingerprint(expected) if is_left_out else None)
        for part in parameter["parts"]:
            key, edges = f"weight/{part['rows'][0]}/{name}", part["rows"]
            entries = [(folder, index["arrays"].get(key)) for folder, index in zip(folders, indexes, strict=True)]
            array = torch.cat([load_file(folder / entry["file"])[key] for folder, entry in entries if entry])
            rows = [row for start, stop in zip(edges[::2], edges[1::2], strict=True) for row in range(start, stop)]
            assert_identical(array, expected[rows].flatten(), key)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int8])
def test_a_fingerprint_does_not_depend_on_the_cut(dtype):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(300_001, generator=generator) * 50).to(dtype)
    assert fingerprint_text(partial_fingerprint(values[:9_000], 0, dtype)) == specified_fingerprint(values[:9_000])
    whole = partial_fingerprint(values, 0, dtype)
    for size in (100_001, 4_096, 299_999):
        shares = [partial_fingerprint(values[at : at + size], at, dtype) for at in range(0, len(values), size)]
        assert fingerprint_text(sum(shares)) == fingerprint_text(whole)
    others = [values.roll(1), values.roll(4_096), values.flip(0), -values, torch.cat([-values[:2], values[2:]])]
    assert len({whole, *(partial_fingerprint(other, 0, dtype) for other in others)}) == 6


def round_trip(value):
    encoder = Encoder("value")
    text = json.dumps(encoder.encode(value, "state"), allow_nan=False)
    arrays = {array.key: array.fetch(0, array.count) for array in encoder.arrays}
    return decode(json.loads(text), arrays.__getitem__)


def test_values_come_back_with_their_types():
    tensors = [torch.tensor(True), torch.empty(0, 3), torch.randn(9, 8).T, torch.randn(40).bfloat16()[::2]]
    value = collections.OrderedDict(
        numbers=[1, 1.0, True, 2**200, -float("inf"), 5e-324, 1 - 2j],
        keys={1: "int", "1": "\udc80", (1, frozenset({2})): None, "tuple": {"dict": []}},
        others=(b"\0", range(1, 9, 2), Path("a/b"), torch.bfloat16, torch.device("cuda:1"), torch.Size([2]), {3}),
        counter=collections.Counter({3: 2}),
        arguments=argparse.Namespace(lr=0.1),
        numpy=[np.float64(0.5), np.uint32(7), np.bool_(True)],
        tensors=tensors,
    )
    assert_identical(round_trip(value), value)
    array = np.arange(60, dtype=np.uint32).reshape(3, 20)[::-1]
    np.testing.assert_array_equal(round_trip(array), array, strict=True)
    assert np.isnan(round_trip(float("nan")))
    tensors[2].resize_(100)  # saving has not fixed its size


@pytest.mark.parametrize(
    "value",
    [
        len,
        collections.defaultdict(list),
        collections.namedtuple("Pair", "a b")(1, 2),
        enum.IntEnum("Level", "LOW").LOW,
        np.array([object()]),
        np.array(["text"]),
        torch.eye(2).to_sparse(),
        torch.zeros(1, dtype=torch.complex128),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_would_not_come_back_as_it_is_is_refused(value):
    with pytest.raises(dsx.CheckpointError, match=r"state\['a'\]\[1\] (is a|cannot be saved)"):
        round_trip({"a": [0, value]})


def test_an_oversized_or_deeply_nested_manifest_is_refused(tmp_path):
    path = tmp_path / "manifest.json"
    path.write_text("[" * 100_000)
    with pytest.raises(dsx.CheckpointError, match="is damaged"):
        read_state_dict(tmp_path)
    with path.open("wb") as file:
        file.truncate(schema.MAX_JSON_SIZE + 1)
    with pytest.raises(dsx.CheckpointError, match="the limit is"):
        read_state_dict(tmp_path)


def test_exported_files_are_what_the_library_reads_in_any_dtype(tmp_path):
    bits = torch.arange(24, dtype=torch.uint8).view(3, 8)
    dtypes = [torch.float64, torch.bfloat16, torch.int8, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]
    tensors = {str(dtype): bits.view(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.empty(0, 3), "strided": bits.T, "every other": bits[0, ::2]}
    items = [Item([name], tensor.shape, tensor.dtype, lambda tensor=tensor: tensor) for name, tensor in tensors.items()]
    write_shards(items, tmp_path / "model.safetensors", 1000)
    assert_identical(dict(load_file(tmp_path / "model.safetensors")), tensors)


def test_the_engine_free_package_imports_nothing_of_the_engines():
    sources = Path(schema.__file__).parent.glob("*.py")
    assert [path.name for path in sources if "zero3" in path.read_text()] == []
