"""The run that wrote fixtures/format-1. Every release must load those files, so they are never written again.

It depends on no other test code, so that the model stays the one that was saved.
"""

from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import save_file
from torch import nn

import deepspeed_ext as dsx

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
CLIENT_STATE = {"epoch": 2, "best": float("inf"), "shape": (3, None), 5: {b"x"}, "order": torch.arange(20)}
WITH_STATE = ["embed.weight[1:3,5]", "kept", "parked"]
KEYS = ("master", "exp_avg", "exp_avg_sq")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 3)
        self.base, self.dropped, self.kept, self.parked = (nn.Linear(3, 3) for _ in range(4))
        self.head = nn.Linear(3, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros(12, dtype=torch.int64))
        for number, param in enumerate(self.parameters()):
            param.data.copy_(((torch.arange(param.numel()) * 5 + number) % 11 - 5).view_as(param) / 8)

    def forward(self, tokens):
        self.calls += 1
        hidden = self.parked(self.kept(self.dropped(self.base(self.embed(tokens)))))
        return nn.functional.cross_entropy(self.head(hidden).float(), tokens.roll(1))


def start():
    model = Model()
    dsx.set_trainable(model, ["dropped", "kept", "parked"])
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 100, "deepspeed_ext": {}},
    }
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def step(engine):
    engine.backward(engine(torch.arange(7, device=engine.device)))
    engine.step()


def whole_state(engine):
    """Weights, masters and moments by DeepSpeed's own getters. It thaws all that has state."""
    dsx.set_trainable(engine, WITH_STATE)
    state = {}
    for name, param in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters(param):
            state[f"weight/{name}"] = param.detach().to("cpu", copy=True)
        for key in KEYS if param.requires_grad else ():
            value = safe_get_full_fp32_param(param) if key == "master" else safe_get_full_optimizer_state(param, key)
            state[f"{key}/{name}"] = value.to("cpu", copy=True)
    return state


def write(directory):
    """On two ranks."""
    engine = start()
    step(engine)
    dsx.set_trainable(engine, WITH_STATE)
    step(engine)
    dsx.set_trainable(engine, ["embed.weight[1:3,5]", "kept"], on_freeze="offload")
    dsx.set_trainable(engine, ["embed.weight[1:3,5]"], on_freeze="keep")
    step(engine)
    engine.save_checkpoint(directory, client_state=CLIENT_STATE, exclude_frozen_parameters=True)
    state = whole_state(engine)
    if dist.get_rank() == 0:
        save_file(state, directory / "expected.safetensors")
