"""Any selection gives the rows that plain Python would, or a ``SelectionError``, without hanging."""

import fnmatch
import re
import warnings

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from deepspeed_ext import SelectionError
from deepspeed_ext.selection import Catalog, TensorInfo, by_name, labels, resolve, resolve_axolotl
from deepspeed_ext.selection.timed_regex import matching_names
from tests.fuzz.support import (
    MAX_MESSAGE,
    count_work,
    either,
    fuzz,
    joined,
    json_values,
    nested,
    outcome,
    spliced,
    without_hanging,
)
from tests.selection.test_axolotl import SPECTRUM
from tests.selection.test_patterns import CATALOG

pytestmark = pytest.mark.filterwarnings("ignore::deepspeed_ext.DeepSpeedExtWarning")

ROWS = list(range(50))
EXPERTS = [f"model.layers.{layer}.mlp.experts.{n}.down_proj.weight" for layer in range(60) for n in range(50)]
SHAPES = {"embed": (2_000_000, 8)} | dict.fromkeys(EXPERTS, (4_096, 8))
LARGE = Catalog(TensorInfo(torch.empty(0), (name,), shape) for name, shape in SHAPES.items())


def listed(rows):
    return [row for start, stop in rows.intervals() for row in range(start, stop)]


def assert_fits(selected):
    """Checks what was selected, and returns whether there was anything to check."""
    for tensor, rows in (selected or {}).items():
        assert tensor.can_train and rows and not rows - tensor.whole
    return bool(selected)


WORDS = ["embed", "layers", "lm_head", "weight", "scale", "codes", "1", "49", "50", "9" * 30, "٣", "\ud800"]


TEXT = joined([*WORDS, "embed[", *"*.![]:,-+ \n\0"])
NAME = st.sampled_from(["embed", " lm_head", "layers.1", "layers.*", "*", "!embed", "*weight "])
NAME_AND_ROWS = st.tuples(NAME, joined(["1", "2", "49", *":,- "], 3)).map(
    lambda pair: f"{pair[0]}[{pair[1]}]" if pair[1] else pair[0]
)


@fuzz(300, accepts=0.1)
@given(either(st.lists(TEXT, max_size=3), st.lists(NAME_AND_ROWS, min_size=1, max_size=2)))
@example([f"embed[{'x' * 5_000}]"])
def test_any_text(patterns):
    return assert_fits(outcome(SelectionError, resolve, patterns, CATALOG))


@fuzz(100, accepts=0.05)
@given(joined(["*", "*", ".", "1", "layers", "mlp", "weight", "e", "s"], max_size=6).filter(bool))
def test_stars_match_as_in_a_shell(pattern):
    expected = {
        tensor.name
        for name, tensor in CATALOG.spellings()
        if tensor.can_train and (fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*"))
    }
    assert set(by_name(outcome(SelectionError, resolve, pattern, CATALOG) or {})) == expected
    return bool(expected)


BOUND = st.none() | st.integers(-50, 50)
INDEX = st.integers(-50, 49) | st.builds(slice, BOUND, BOUND, st.none() | st.integers(-60, 60).filter(bool))


def written(index):
    if isinstance(index, int):
        return str(index)
    return ":".join("" if field is None else str(field) for field in (index.start, index.stop, index.step))


@fuzz(100, accepts=0.25)
@given(st.lists(st.tuples(st.booleans(), st.lists(INDEX, min_size=1, max_size=3)), max_size=5))
def test_rows_are_those_of_a_python_list(steps):
    patterns, expected = [], set()
    for removes, indices in steps:
        each = [set(np.atleast_1d(ROWS[index]).tolist()) for index in indices]
        picked = set.union(*each)
        overlap = len(each) == 2 and set.intersection(*each) and slice in map(type, indices)
        pattern = f"{'!' * removes}embed[{','.join(map(written, indices))}]"
        if overlap or (len(indices) > 1 and not {"::", "0::", "::1", "0::1"}.isdisjoint(map(written, indices))):
            assert outcome(SelectionError, resolve, pattern, CATALOG) is None  # it is written as columns are
        elif picked:
            patterns.append(pattern)
            expected = expected - picked if removes else expected | picked
    selected = by_name(resolve(patterns, CATALOG))
    assert [listed(rows) for rows in selected.values()] == ([sorted(expected)] if expected else [])
    return bool(selected)


CONTAINERS = [
    list,
    np.array,
    torch.tensor,
    lambda items: list(np.array(items)),
    lambda items: list(torch.tensor(items)),
]


@fuzz(100, accepts=1)
@given(
    st.lists(st.booleans(), min_size=50, max_size=50).filter(any) | st.lists(st.integers(-50, 49), min_size=1),
    st.sampled_from(CONTAINERS),
)
@example([False] * 49 + [True], CONTAINERS[-1])
def test_masks_and_indices_in_any_container(items, container):
    selected = by_name(resolve({"embed": container(items)}, CATALOG))
    assert listed(selected["embed.weight"]) == sorted(set(np.arange(50)[items]))
    return bool(selected)


ODD = [
    lambda: 10**5_000,
    lambda: b"1",
    lambda: nested(5_000),
    lambda: torch.tensor(1),
    lambda: torch.tensor([1, 2]).to_sparse(),
    lambda: torch.tensor([[1], [2]]),
    lambda: torch.ones(2, dtype=torch.long, device="meta"),
    lambda: torch.ones((), dtype=torch.long, device="meta"),
    lambda: np.array("embed"),
    lambda: np.array([None, 1]),
    lambda: np.timedelta64(1),
    lambda: range(0, 10**30, 7),
]
LEAVES = json_values(["embed", "1:3", "[2]", "*"]) | st.sampled_from(ODD).map(lambda make: make())


ROW_VALUES = LEAVES | st.lists(LEAVES, max_size=2) | st.builds(slice, LEAVES, LEAVES, LEAVES)
OBJECTS = LEAVES | st.dictionaries(st.sampled_from(["embed", "!embed", "scale", 1]), ROW_VALUES, max_size=2)


ROWS_OF_EMBED = st.fixed_dictionaries({"embed": either(INDEX, ROW_VALUES)})


# Each object is hidden in a function, since some cannot be printed.
@fuzz(200, accepts=0.1)
@given(either(OBJECTS, ROWS_OF_EMBED).map(lambda value: lambda: value))
def test_any_object(selection):
    return assert_fits(outcome(SelectionError, resolve, selection(), CATALOG))


@pytest.mark.parametrize("number", range(len(ODD)))
def test_odd_objects_in_every_place(number):
    for place, valid in [
        (lambda value: value, "embed"),
        (lambda value: [value], "embed"),
        (lambda value: {"embed": value}, 1),
        (lambda value: {"embed": [value]}, 1),
        (lambda value: {"embed": slice(value, None)}, 1),
    ]:
        assert_fits(outcome(SelectionError, resolve, place(ODD[number]()), CATALOG))
        assert assert_fits(resolve(place(valid), CATALOG))


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"embed": torch.ones(50, dtype=torch.uint8)}, "uint8.*mask"),
        ({"embed": [torch.tensor(True), 3]}, "not True"),
        ({"*", "!embed"}, "a set has no order"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(selection, message):
    with pytest.raises(SelectionError, match=message):
        resolve(selection, CATALOG)


REGEX = [*WORDS, ".+", "[0-9]", "[3:]", "{2}", "{9999999999}", "(?i)", "(?L)", "(?=", "(?<=", "\\1", *"^$.*+?|()[]:\\"]


PATH_OR_REGEX = joined([*REGEX, "~", "/", ".yml", "\0"]).filter(lambda text: text[:1] != "/")
NAME_AND_REGEX = st.tuples(st.sampled_from(["embed", "layers.1", ".+", "lm_head|"]), joined(REGEX, 2)).map("".join)


@fuzz(250, accepts=0.1)
@given(either(st.lists(joined(REGEX), max_size=2), PATH_OR_REGEX, st.lists(NAME_AND_REGEX, min_size=1, max_size=2)))
@example("~no such user/a.yml")
@example(["(?a)(?u)embed"])
def test_any_axolotl_list(source):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return assert_fits(outcome(SelectionError, resolve_axolotl, source, CATALOG))


SHORT_NAMES = ["a", "ab", "aab", "abab", "aaaa", "aA", "b.a", "A1", "1]", "a{e}", "a:]", "a b", "a\nb"]
ITEMS = [*"aaabA1.^$i #{", *(f"\\{letter}" for letter in "bBwWdZ1"), "[^a]", "[[:digit:]]", "[]a]", "\\141", "(?#[)"]
REPEATS = ["", "", "", "*", "+", "?", "*?", "{2}", "{,2}", "{9}", "{7,9}", "{e}", "{e<=1}", "{1, 2}"]
GROUPS = ["(", "(", "(?:", "(?i:", "(?m:", "(?s:", "(?=", "(?!", "(?<=", "(?(1)"]


def sequences(items):
    return st.lists(st.tuples(items, st.sampled_from(REPEATS)).map("".join), min_size=1, max_size=3).map("".join)


EXPRESSIONS = st.recursive(
    sequences(st.sampled_from(ITEMS)),
    lambda inner: sequences(
        inner | st.builds("{}{})".format, st.sampled_from(GROUPS), inner | st.builds("{}|{}".format, inner, inner))
    ),
    max_leaves=4,
)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@fuzz(400, accepts=0.15)
@given(EXPRESSIONS)
def test_an_expression_matches_what_it_matches_in_re(expression):
    try:
        expected = list(filter(re.compile(expression).match, SHORT_NAMES))
    except re.error:
        expected = None
    assert outcome(SelectionError, matching_names, expression, SHORT_NAMES) == expected
    return bool(expected)


def test_any_yaml_file(tmp_path):
    path = tmp_path / "snr.yaml"
    pieces = [b"&a ", b"*a", b"!!int ", b"\n---\n", b"\n- ", b": ", b"? ", b'"\\U', b"\xff\xfe", b"%YAML ", b"|9", b"["]

    @fuzz(100, accepts=0.1)
    @given(spliced(SPECTRUM.encode(), pieces))
    @example(b'unfrozen_parameters: "\\UFFFFFFFF"')
    @example(b"unfrozen_parameters: &a [*a]")
    @example(b"unfrozen_parameters: *" + b"a" * 5_000)
    @example(b"- " * 5_000)
    def check(content):
        path.write_bytes(content)
        return assert_fits(outcome(SelectionError, resolve_axolotl, str(path), CATALOG))

    check()


@pytest.mark.parametrize("function", [resolve, resolve_axolotl])
def test_a_pattern_for_each_row_takes_linear_time(function):
    catalog = Catalog([LARGE.tensors["embed"]])

    def work_per_pattern(count):
        selected, lines, allocated = count_work(function, [f"embed[{2 * row}]" for row in range(count)], catalog)
        assert listed(by_name(selected)["embed"]) == list(range(0, 2 * count, 2))
        return np.array([lines, allocated]) / count

    work_per_pattern(2)  # The first call also pays for imports and caches.
    growth = work_per_pattern(2_000) / work_per_pattern(200)
    assert growth.max() < 1.25, f"lines and bytes for each pattern grew by {growth}"


def test_large_selections_are_within_the_limits():
    with without_hanging():
        assert len(by_name(resolve(["embed[::2]"], LARGE))["embed"].to_plain()) == 2_000_000
        assert labels(resolve(EXPERTS, LARGE)) == EXPERTS
        assert labels(resolve("*" * 1_000, LARGE)) == list(LARGE.tensors)
        assert labels(resolve_axolotl([".+layers.[0-9]+.+(down|up)_proj.*"], LARGE)) == EXPERTS


@pytest.mark.parametrize(
    ("function", "selection", "message"),
    [
        (resolve, "*e" * 499 + "*x", "matches no parameter"),
        (resolve, "*" * 999 + "Q", "matches no parameter"),
        (resolve, f"embed[{'::2,' * 1_000}0]", "more than 1,000,000 runs"),
        (resolve, "*[::2]", "more than 1,000,000 runs"),
        (resolve, "x" * 10_000_001, "longer than 10,000,000"),
        (resolve_axolotl, ["x" * 1_001], "1 to 1,000 characters"),
        (resolve_axolotl, [r"(\S|\S\S|.+)*\d$"], "too many ways"),
        (resolve_axolotl, [r"(?=(\S|\S\S|.+)*\d$)"], "too many ways"),
        (resolve_axolotl, ["((){9999}){9999}Q"], "repeats expand to more than 100,000"),
        (resolve_axolotl, ["(" * 6 + ".?" + "){9999}" * 6], "repeats expand to more than 100,000"),
        (resolve_axolotl, ["(" * 40 + "m" + ")+" * 40], "repeats expand to more than 100,000"),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value)[:20],
)
def test_what_would_run_for_hours_is_refused(function, selection, message):
    with without_hanging(), pytest.raises(SelectionError, match=message) as caught:
        function(selection, LARGE)
    assert len(str(caught.value)) < MAX_MESSAGE


@pytest.mark.parametrize("regex", [".+" * 12 + "Q", "(.+)+Q", r"(\S|\S\S|.+)*Q", r"\S?" * 40 + "Q", "(?=(.+)+Q)"])
def test_what_would_take_re_hours_to_rule_out_is_refused(regex):
    """``regex`` rules some of these out at once, and runs out of time on the others."""
    with without_hanging(), pytest.raises(SelectionError, match=r"too many ways|selects no parameter"):
        resolve_axolotl([regex], LARGE)


@pytest.mark.parametrize("regex", [r"(\w+.)+down_proj", r"(\w+.){1,9}down_proj", r"\w+.\w+.\d+.\w+.\w+.\w+.down_proj"])
def test_words_between_dots_are_not_refused(regex):
    parent = model = torch.nn.Module()
    for name in ("model", "layers", "0", "mlp", "experts", "7"):
        parent.add_module(name, parent := torch.nn.Module())
    parent.down_proj, parent.up_proj = torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1)
    assert labels(resolve_axolotl([regex], Catalog.of(model))) == ["model.layers.0.mlp.experts.7.down_proj.weight"]
