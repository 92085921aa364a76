"""Bounds on what the ranks send to stay in step. They leave the size and the number of the votes open."""

SMALL_BYTES = 256


def assert_little_bookkeeping(traffic, at_most):
    assert 0 < len(traffic.bookkeeping) <= at_most and max(traffic.bookkeeping) <= SMALL_BYTES, traffic.collectives
