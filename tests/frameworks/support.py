import torch

from tests.support.engines import assert_same_bits


def moved(end, start):
    """The names of the tensors in which any bit has changed."""
    assert end.keys() == start.keys()
    return {name for name in end if not torch.equal(*(of[name].cpu().view(torch.int32) for of in (end, start)))}


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same_bits(actual[name], expected[name], name)
