"""A changed checkpoint reads as the original did, or raises a ``CheckpointError``.

Changed bytes are what a disk or a copy does, and checksums catch them. Changed JSON with right checksums is what
another writer of the format could produce, and has to be caught by the reader's own checks.
"""

import json
import pprint
import re
import shutil

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file, save

from deepspeed_ext import CheckpointError
from deepspeed_ext.checkpoint import read_state_dict
from deepspeed_ext.checkpoint.export.base_model import BaseWeights
from deepspeed_ext.checkpoint.export.folder import Export
from deepspeed_ext.checkpoint.export.weights import Weights
from deepspeed_ext.checkpoint.format import schema
from deepspeed_ext.checkpoint.format.dtypes import STORABLE, dtype_name
from deepspeed_ext.checkpoint.format.values import Encoder, decode
from deepspeed_ext.checkpoint.storage.audit import find_damage, summarize
from deepspeed_ext.checkpoint.storage.reader import Reader
from deepspeed_ext.cli import main
from tests.checkpoint.format_1 import FIXTURE, Model
from tests.fuzz.support import MAX_MESSAGE, either, fuzz, json_values, mutate, nested, outcome, spliced, without_hanging
from tests.support.runs import assert_identical

MANIFEST = "global_step3/manifest.json"
INDEXES = sorted(str(path.relative_to(FIXTURE)) for path in FIXTURE.glob("*/*/*/index.json"))
DATA = sorted(str(path.relative_to(FIXTURE)) for path in FIXTURE.glob("*/*/*/*.safetensors"))
BASE = "base.safetensors"
FILES = {name: (FIXTURE / name).read_bytes() for name in ["latest", MANIFEST, *INDEXES, *DATA]}
FILES[BASE] = save({f"base.{name}": tensor for name, tensor in Model().base.state_dict().items()})
DTYPES = [dtype_name(dtype) for dtype in STORABLE]
NAMES = ["kept.weight", "kept.bias", "head.weight", "calls", "_orig_mod.calls", "__metadata__", "buffer/0", "value/0"]
TAGS = ["tuple", "set", "size", "dict", "counter", "namespace", "float", "device", "bytes", "range", "dtype", "tensor"]


class Copy:
    def __init__(self, folder):
        self.folder = shutil.copytree(FIXTURE, folder / "saved")
        self.output, self.base = folder / "exported", self.folder / BASE
        self._changed = {BASE}
        self.change({})
        self.expected = self.read()

    def change(self, contents):
        """Give these files new content, and all others their own."""
        for name in self._changed | contents.keys():
            (self.folder / name).write_bytes(contents.get(name, FILES[name]))
        self._changed = set(contents)

    def rewrite(self, edit):
        """Apply ``edit(manifest, first_index)``, and put the checksums right."""
        manifest, index = (json.loads(FILES[name]) for name in (MANIFEST, INDEXES[0]))
        manifest["hugging_face"] = {"config": {"dtype": "bfloat16", "text": {}}, "tied": ["head.weight"], "prefix": ""}
        stated = manifest["indexes"][0]
        edit(manifest, index)
        index_text = json.dumps(index).encode()
        text = json.dumps(manifest | {"checksum": "0" * 32}).replace(stated, schema.checksum(index_text))
        text = text.replace("0" * 32, schema.checksum(text.encode()), 1)
        self.change({MANIFEST: text.encode(), INDEXES[0]: index_text})

    def read(self):
        return read_state_dict(self.folder, dtype="fp32", base=self.base)

    def export(self):
        weights = Weights(Reader.open(self.folder), BaseWeights(self.base))
        Export(weights, torch.float32).write(self.output, 10**9)
        return load_file(self.output / "model.safetensors")

    def damage(self):
        reader = Reader.open(self.folder)
        json.dumps(summarize(reader), ensure_ascii=False).encode()  # it can be printed
        return find_damage(reader)


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # it would take most of the time
    return Copy(tmp_path)


def test_changed_bytes(copy):
    pieces = [b"\0", b"\xff" * 8, b"9", b"-", b"[", b'"', b"\n", b"/", b"..", b"\xef\xbb\xbf", b"x" * 5_000]
    names = st.sampled_from(["latest", MANIFEST, BASE, *INDEXES]) | st.sampled_from(DATA)

    @fuzz(60, accepts=0.1)
    @given(names.flatmap(lambda name: st.tuples(st.just(name), spliced(FILES[name], pieces))))
    @example(("latest", b"x" * 5_000))
    @example(("latest", "global_step3".encode("utf-16")))
    def check(change):
        name, content = change
        copy.change({name: content})
        states = [outcome(CheckpointError, read) for read in (copy.read, copy.export)]
        for state in states:
            if state is not None:
                assert_identical(dict(sorted(state.items())), dict(sorted(copy.expected.items())))
        damage = outcome(CheckpointError, copy.damage)
        if name not in ("latest", BASE):
            assert (damage == []) == (content == FILES[name])
        return all(states)

    check()


def check_rewritten(copy):
    """Returns whether the checkpoint was verified, read and exported."""
    damage = outcome(CheckpointError, copy.damage)
    state, exported = outcome(CheckpointError, copy.read), outcome(CheckpointError, copy.export)
    assert all(len(message) < MAX_MESSAGE for message in damage or ())
    if damage == []:
        read_state_dict(copy.folder)  # what verifies can be read
    for name, tensor in (*(state or {}).items(), *(exported or {}).items()):
        # A manifest is believed when it says what the model's dtype was, or that fewer rows have masters.
        if name in ("embed.weight", "dropped.weight", "kept.weight", "kept.bias"):
            assert torch.equal(tensor.bfloat16().flatten(), copy.expected[name].bfloat16().flatten()), name
    return damage == [] and bool(state) and bool(exported)


def test_changed_json_with_right_checksums(copy):
    values = json_values([*DTYPES, *NAMES, *TAGS]) | st.sampled_from([*DTYPES, *NAMES])

    @fuzz(120, accepts=0.04)
    @given(st.integers(0, 1), st.integers(1, 2), st.data())
    def check(which, changes, data):
        copy.rewrite(lambda *documents: [mutate(documents[which], data.draw, values) for _ in range(changes)])
        return check_rewritten(copy)

    check()


@pytest.mark.parametrize(
    "place",
    [
        lambda manifest, index: manifest["parameters"][0],
        lambda manifest, index: manifest["parameters"][1],
        lambda manifest, index: manifest["parameters"][3],
        lambda manifest, index: index["arrays"]["weight/0/kept.weight"],
        lambda manifest, index: index["arrays"]["master/0/kept.weight"],
    ],
    ids=["rows", "omitted", "frozen", "weight", "master"],
)
def test_every_dtype(place, copy):
    accepted = []
    for dtype in DTYPES:
        copy.rewrite(lambda *documents, dtype=dtype: place(*documents).update(dtype=dtype))
        if check_rewritten(copy):
            accepted.append(dtype)
    assert place(*(json.loads(FILES[name]) for name in (MANIFEST, INDEXES[0])))["dtype"] in accepted


def rename_buffer(name):
    return lambda manifest, index: index["values"]["module"]["dict"][0].__setitem__(0, name)


def share_bytes(manifest, index):
    arrays = index["arrays"]
    arrays["master/0/kept.bias"]["offset"] = arrays["master/0/kept.weight"]["offset"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m, i: i["arrays"]["weight/0/kept.bias"].update(dtype="float16"), "kept.bias.*float16"),
        (lambda m, i: i["arrays"]["state.exp_avg/0/kept.bias"].update(dtype="int32"), "kept.bias.*int32"),
        (lambda m, i: i["arrays"]["buffer/0"].update(dtype="float64"), "buffer/0.*float64"),
        (lambda m, i: m["parameters"][3].update(dtype="int8"), "dropped.weight.*int8"),
        (lambda m, i: m["parameters"][0]["names"].append("\ud800"), "names"),
        (lambda m, i: m["parameters"][1].update(shape=[2**40] * 50_000), "shape.*at most 64"),
        (lambda m, i: m.update(world_size=100_001), "world_size.*100000"),
        (lambda m, i: m["hugging_face"].update(config=nested(600, lambda inner: {"a": inner})), "nested too deeply"),
        (lambda m, i: i["values"].update(client={"dict": [{"range": [0, 2**50, 1]}]}), "index.json is damaged"),
        (rename_buffer("head.weight"), "head.weight.*both a parameter and a buffer"),
        (rename_buffer(1), "name of a buffer"),
        (share_bytes, "checksum of master/0/kept.bias"),
    ],
)
def test_verify_names_the_contradiction(edit, message, copy, capsys):
    copy.rewrite(edit)
    with without_hanging():
        assert main(["verify", str(copy.folder)]) == 1
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("name", ["_orig_mod.kept.bias", "__metadata__"])
def test_export_drops_no_tensor_for_its_name(name, copy):
    copy.rewrite(rename_buffer(name))
    with pytest.raises(CheckpointError, match="cannot be exported"):
        copy.export()


ENCODED = Encoder("value").encode(
    [1, "a", (2.5, None), {"b": b"c"}, {3}, range(4), torch.ones(2), torch.int8], "values"
)


@fuzz(100, accepts=0.15)
@given(
    st.recursive(
        either(json_values([*DTYPES, "00", "0000803f", "cpu", "inf"]), st.sampled_from(ENCODED)),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(st.sampled_from([*TAGS, "ndarray", "numpy_scalar"]), inner, min_size=1, max_size=1)
            | st.fixed_dictionaries({"dtype": st.sampled_from(DTYPES), "shape": inner, "hex": inner})
        ),
        max_leaves=5,
    )
)
@example({"dict": [{"range": [0, 2**50, 1]}]})
def test_any_encoded_value(encoded):
    def read():
        with schema.decoding(FIXTURE):
            return [decode(encoded, {}.__getitem__)]  # The list tells a decoded None from a refusal.

    decoded = outcome(CheckpointError, read)
    if decoded is None:
        return False
    # What was read can be saved again, and comes back the same.
    encoder = Encoder("value")
    text = json.dumps(encoder.encode(decoded, "state"), allow_nan=False)
    arrays = {array.key: array.fetch(0, array.count) for array in encoder.arrays}
    assert pprint.pformat(decode(json.loads(text), arrays.__getitem__)) == pprint.pformat(decoded)
    return True


def test_a_manifest_far_above_real_use_is_within_the_limits():
    """Its size is extrapolated from a hundredth: 30,000 tensors, 1,000,000 runs of rows and 100,000 ranks."""
    manifest = json.loads(FILES[MANIFEST])
    names = [f"base_model.model.model.layers.60.mlp.experts.{number}.down_proj.weight" for number in range(300)]
    rows = list(range(1_000_000, 1_020_000))
    parts = [{"rows": edges, "dtype": "bfloat16"} for edges in (rows, [0, *rows, 2_000_000])]
    embed = manifest["parameters"][0] | {"shape": [2_000_000, 8], "parts": parts, "restriction": rows}
    trainable = {"embed.weight": rows} | {name: [0, 3] for name in names}
    manifest |= {
        "world_size": 1_000,
        "indexes": manifest["indexes"] * 500,
        "parameters": [embed, *(manifest["parameters"][3] | {"names": [name]} for name in names)],
        "trainable": trainable,
        "configured": trainable,
        "cohorts": [manifest["cohorts"][0] | {"rows": trainable}],
    }
    assert 100 * len(schema.seal(schema.Manifest.model_validate(manifest))) < schema.MAX_JSON_SIZE
