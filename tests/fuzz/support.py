"""What the fuzz tests share. For a longer search: ``FUZZ_SCALE=30 pytest tests/fuzz``."""

import functools
import os
import signal
import sys
import tracemalloc
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
MAX_MESSAGE = 3_000


def fuzz(examples, accepts):
    """Goes above ``@given``, on a check that returns whether its input was accepted and the result examined.

    Code that refuses everything would pass most checks, so the test fails unless at least the share ``accepts`` of
    the inputs is accepted.
    """
    options = settings(
        max_examples=examples * SCALE,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )

    def decorate(search):
        check, accepted = search.hypothesis.inner_test, []

        @functools.wraps(check)
        def counted(*arguments, **keywords):
            accepted.append(bool(check(*arguments, **keywords)))

        def test():
            accepted.clear()
            search()
            assert sum(accepted) >= accepts * len(accepted) > 0, f"{sum(accepted)} of {len(accepted)} inputs accepted"

        search.hypothesis.inner_test = counted
        search = options(search)
        return test

    return decorate


def count_work(function, *arguments):
    """Returns the result, the lines of Python that ran, and the bytes that they allocated, even if only briefly.

    The bytes show work that hides in a single line, such as copying a list or sorting an array.
    """
    lines = allocated = held = 0

    def trace(frame, event, argument):
        nonlocal lines, allocated, held
        now, peak = tracemalloc.get_traced_memory()
        lines, allocated, held = lines + 1, allocated + peak - held, now
        tracemalloc.reset_peak()
        return trace

    previous = sys.gettrace()
    tracemalloc.start()
    sys.settrace(trace)
    try:
        return function(*arguments), lines, allocated
    finally:
        sys.settrace(previous)
        tracemalloc.stop()


@contextmanager
def without_hanging(seconds=60):
    """The limit is on processor time, so that a busy machine does not fail the test."""
    previous = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail(f"still running after {seconds} seconds"))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def outcome(allowed, function, *arguments, **options):
    """Returns the result, or None after an error of the allowed kind whose message is short enough to read."""
    try:
        with without_hanging():
            return function(*arguments, **options)
    except allowed as error:
        assert 0 < len(str(error)) < MAX_MESSAGE
        return None


def nested(depth, wrap=lambda inner: [inner]):
    value = None
    for _ in range(depth):
        value = wrap(value)
    return value


def joined(pieces, max_size=8):
    return st.lists(st.sampled_from(pieces), max_size=max_size).map("".join)


def either(*strategies):
    """Picks each strategy equally often, where ``|`` would give more weight to one that has choices of its own."""
    return st.sampled_from(strategies).flatmap(lambda strategy: strategy)


def json_values(words):
    numbers = st.sampled_from([-1, 0, 1, 2, 3, 7, 2**40, 2**70, 10**400, 1.5]) | st.floats()
    texts = st.sampled_from(words) | st.text(max_size=4) | st.sampled_from(["\0", "\ud800", "../x", "x" * 5_000])
    return st.recursive(
        st.none() | st.booleans() | numbers | texts,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=2),
        max_leaves=4,
    )


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(child)


def mutate(document, draw, values):
    """Replace, delete, rename or repeat one item, at any depth."""
    found = list(places(document))
    if not found:
        return
    node, key = found[draw(st.randoms(use_true_random=True)).randrange(len(found))]  # integers() favours the first
    action = draw(st.sampled_from(["replace", "replace", "nudge", "delete", "move"]))
    if action == "nudge" and type(node[key]) is int:
        node[key] += draw(st.sampled_from([-2, -1, 1, 2]))
    elif action == "delete":
        del node[key]
    elif action == "move" and isinstance(node, dict):
        node[str(draw(values))] = node.pop(key)
    elif action == "move":
        node.append(node[key])
    else:
        node[key] = draw(values)


@st.composite
def spliced(draw, content, pieces):
    """Draws the bytes with a few ranges replaced, or with the end cut off."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        stop = start + draw(st.sampled_from([0, 1, 1, 5, len(content)]))
        content = content[:start] + draw(st.sampled_from([b"", *pieces]) | st.binary(max_size=3)) + content[stop:]
    return content
