"""The smallest transformers model that can be resized and given adapters, so that an action takes milliseconds."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from tests.support.engines import device
from tests.support.models import VOCABULARY, WIDTH, Block, seeded


class Config(PreTrainedConfig):
    model_type = "stress"


class Model(PreTrainedModel):
    config_class = Config
    _tied_weights_keys = {"head.weight": "embed.weight"}  # noqa: RUF012

    def __init__(self, tied, reentrant, seed):
        super().__init__(Config(vocab_size=VOCABULARY, hidden_size=WIDTH, tie_word_embeddings=tied))
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.gain = nn.Parameter(torch.rand(()) + 1)
        self.reentrant = reentrant
        self.post_init()

    def _init_weights(self, module):
        """torch's larger values give every tensor a gradient that is worth comparing."""

    def get_input_embeddings(self):
        return self.embed

    def set_input_embeddings(self, embeddings):
        self.embed = embeddings

    def get_output_embeddings(self):
        return self.head

    def set_output_embeddings(self, head):
        self.head = head

    def batch(self, seed, micro, rank):
        return torch.randint(self.config.vocab_size, (4, 6), generator=seeded(seed, micro, rank)).to(device())

    def forward(self, tokens):
        hidden = self.embed(tokens[:, :-1])
        recompute = self.reentrant is not None and torch.is_grad_enabled()
        if recompute and self.reentrant and not hidden.requires_grad:
            hidden.requires_grad_()
        for layer in self.layers:
            hidden = checkpoint(layer, hidden, use_reentrant=self.reentrant) if recompute else layer(hidden)
        logits = self.head(hidden) * self.gain
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
