"""Tiny models whose forward returns the loss. Their odd sizes give padding, and rows cut by a shard's edge."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.engines import device

VOCABULARY, WIDTH = 13, 7


def seeded(*seeds):
    return torch.Generator().manual_seed(hash(seeds) % 2**31)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + torch.tanh(self.linear(self.norm(hidden)))


class Experts(nn.Module):
    """A mixture in which the data picks the expert, so that ranks use different ones."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.fused = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / WIDTH)

    def forward(self, hidden, choice):
        return hidden + torch.tanh(self.experts[choice](hidden) @ self.fused[choice])


class Net(nn.Module):
    def __init__(self, tied=False, reentrant=None, experts=False):
        """``reentrant`` turns on activation checkpointing of that kind."""
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(3))
        self.moe = Experts() if experts else None
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.gain = nn.Parameter(torch.tensor(1.5))  # most ranks hold only its padding
        self.reentrant = reentrant
        if tied:
            self.head.weight = self.embed.weight

    @staticmethod
    def batch(seed, micro, rank):
        tokens = torch.randint(VOCABULARY, (4, 6), generator=seeded(seed, micro, rank))
        tokens[0, 0] = seed + rank if seed + rank < VOCABULARY else 0
        return tokens.to(device())

    def forward(self, tokens):
        hidden = self.embed(tokens[:, :-1])
        if self.reentrant and not hidden.requires_grad:
            hidden.requires_grad_()
        for layer in self.layers:
            if self.reentrant is None:
                hidden = layer(hidden)
            else:
                hidden = checkpoint(layer, hidden, use_reentrant=self.reentrant)
        if self.moe is not None:
            hidden = self.moe(hidden, int(tokens[0, 0]) % 3)
        logits = self.head(hidden) * self.gain
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.second = nn.Linear(WIDTH, 1)

    @staticmethod
    def batch(seed, micro, rank):
        return torch.randn(4, WIDTH, generator=seeded(seed, micro, rank)).to(device())

    def forward(self, inputs):
        hidden = torch.tanh(self.first(inputs.to(self.first.weight.dtype)))
        return (self.second(hidden).float() - inputs[:, :1]).square().mean()


def build(make=Net, seed=0):
    torch.manual_seed(seed)
    return make()


def own_batch(model, seed=0, micro=0):
    return model.batch(seed, micro, dist.get_rank())
