"""Leaf modules, whose gradients are reduced together because ranks use different experts."""

import pytest
import torch
from deepspeed.utils import set_z3_leaf_modules
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.models import VOCABULARY, WIDTH, Experts, Net
from tests.support.twin import Twin


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(VOCABULARY, WIDTH) for _ in range(2))

    def forward(self, tokens, choice):
        return self.tables[choice % 2](tokens)


class Mixture(nn.Module):
    batch = staticmethod(Net.batch)

    def __init__(self, call, tied=False):
        super().__init__()
        self.call = call
        self.lookup = Lookup()
        self.below = nn.Linear(WIDTH, WIDTH)
        self.moe = Experts()
        self.above = nn.Linear(WIDTH, 1)
        if tied:
            self.below.weight = self.moe.experts[0].weight
        set_z3_leaf_modules(self, [Experts, Lookup])

    def forward(self, tokens):
        choice = int(tokens[0, 0]) % 3
        return self.above(self.call(self.moe, self.below(self.lookup(tokens, choice)), choice)).square().mean()


CALLS = {
    "positional": lambda moe, hidden, choice: moe(hidden, choice),
    "keywords": lambda moe, hidden, choice: moe(choice=choice, hidden=hidden),
    "twice": lambda moe, hidden, choice: moe(moe(hidden, choice), (choice + 1) % 3),
    "checkpointed": lambda moe, hidden, choice: checkpoint(moe, hidden, choice, use_reentrant=False),
    "reentrant": lambda moe, hidden, choice: checkpoint(moe, hidden.requires_grad_(), choice, use_reentrant=True),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", CALLS)
def test_a_leaf_trains_whatever_lies_below_it(call):
    twin = Twin(["moe"], make=lambda: Mixture(CALLS[call]), zero={"reduce_bucket_size": 10_000})
    twin.train(2)
    for patterns in (["moe.experts.1"], ["below", "moe.fused[1]"], ["lookup", "moe.experts.2"], ["above"]):
        twin.select(patterns)
        twin.train(3)


@pytest.mark.ranks(2)
def test_a_weight_tied_to_one_outside_the_leaf():
    twin = Twin(["*"], make=lambda: Mixture(CALLS["positional"], tied=True))
    twin.train(3)


@pytest.mark.ranks(2)
def test_a_plain_backward_over_two_forwards():
    twin = Twin(["moe", "lookup"], make=lambda: Mixture(CALLS["positional"]))
    for _ in range(2):
        torch.stack([twin.engine(twin.batch(micro)) for micro in range(2)]).mean().backward()
        twin.engine.step()
        twin.reference.step(twin.expected_gradients([0, 1]))
        twin.check()
