"""A load runs no code that the checkpoint chooses."""

import collections
import dataclasses
import datetime
import enum
import fractions
import typing
import uuid

import numpy as np
import pytest
import torch
import torch.distributed as dist

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint.format.object_state import from_plain, to_plain
from tests.support.runs import Counting, start, step

CALLS = []


def mark(*arguments):
    CALLS.append(arguments)


@dataclasses.dataclass
class Constructed:
    text: str = ""
    __post_init__ = __call__ = __iter__ = mark


@dataclasses.dataclass
class Restored:
    __setstate__ = mark


class Allocated(tuple):
    __new__ = mark


class Filled(dict):
    append = __setitem__ = mark


class Guarded:
    text = property(None, mark)


class Bits(enum.Flag):
    ONE = 1
    _missing_ = classmethod(mark)


class Owner(Counting):
    """Everything in this file is in its package."""

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def marked(kind, content):
    return {"deepspeed_ext.object": kind, "content": content}


def name(value):
    return f"{value.__module__}.{value.__qualname__}"


def parts(maker, allocates=False, arguments=(), state=None, items=(), pairs=()):
    fields = {"arguments": arguments, "state": state, "items": items, "pairs": pairs}
    return marked("parts", {"maker": maker, "allocates": allocates, **fields})


def namespace(**attributes):
    return parts("types.SimpleNamespace", state=attributes)


INSTANCE = parts(name(Constructed), True)
FORGED = {
    "a function": marked("name", name(mark)),
    "a class": marked("name", name(Constructed)),
    "a method": marked("method", [INSTANCE, "__post_init__"]),
    "a constructor": parts(name(Constructed)),
    "an instance's append": parts("types.SimpleNamespace", state={"append": INSTANCE}, items=[1]),
    "a class's append": parts(name(Filled), True, items=[1]),
    "__setitem__": parts(name(Filled), True, pairs=[(1, 2)]),
    "__setstate__": parts(name(Restored), True, state={"text": 1}),
    "__new__": parts(name(Allocated), True),
    "a property": parts(name(Guarded), True, state=(None, {"text": 1})),
    "_missing_": marked("member", [name(Bits), 2]),
    "keys of an argument": parts("builtins.dict", arguments=[namespace(keys=INSTANCE)]),
    "keys of the state": parts(name(Guarded), True, state=(namespace(keys=INSTANCE), {})),
    "arguments that iterate": parts("builtins.list", arguments=INSTANCE),
}


@pytest.mark.parametrize("holds_one", [False, True], ids=["imported", "live"])
@pytest.mark.parametrize("route", FORGED)
def test_a_forged_object_is_refused_before_anything_runs(route, holds_one):
    live = Constructed() if holds_one else None
    CALLS.clear()
    with pytest.raises(dsx.CheckpointError):
        from_plain(FORGED[route], "state", live, Owner())
    assert not CALLS


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    count: int


class Pair(typing.NamedTuple):
    first: object
    second: object


def test_honest_objects_need_no_permission():
    value = [
        Pair(Frozen(1), {Frozen(2)}),
        collections.Counter([Frozen(3)]),
        collections.OrderedDict(a=collections.defaultdict(list, b=collections.deque([Frozen(4)], 2))),
        [datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), fractions.Fraction(1, 3), uuid.UUID(int=1)],
        [np.str_("a"), bytearray(b"b"), slice(1, 2), {**INSTANCE, "count": Frozen(5)}],
    ]
    assert from_plain(to_plain(value, "state"), "state") == value


def test_the_user_can_allow_a_method():
    with torch.serialization.safe_globals([mark]):
        assert from_plain(FORGED["a method"], "state").__func__ is mark


@pytest.mark.every_stage
@pytest.mark.ranks(2)
@pytest.mark.parametrize("block", [None, ()], ids=["plain DeepSpeed", "our format"])
def test_data_that_looks_like_an_object_comes_back_as_data(tmp_path, block):
    saved, resumed = start(None, make=Owner, block=block), start(None, make=Owner)
    step(saved)
    CALLS.clear()
    forged = parts("types.SimpleNamespace", state={"append": FORGED["a function"]}, items=[1])
    saved.module.calls = forged
    saved.save_checkpoint(tmp_path, client_state={"data": forged})
    dist.barrier()
    assert resumed.load_checkpoint(tmp_path)[1]["data"] == resumed.module.calls == forged
    assert not CALLS
