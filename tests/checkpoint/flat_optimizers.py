"""The runs that wrote fixtures/flat-optimizers, with the package as it was at commit dabce6c.

That release gave these optimizers flat shards. Every later one must load the files, so they are never written again.
"""

from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state
from prodigyopt import Prodigy
from safetensors.torch import save_file
from torch import nn

import deepspeed_ext as dsx

FIXTURE = Path(__file__).parent / "fixtures" / "flat-optimizers"
# Each optimizer, and the moments that it kept for each element.
OPTIMIZERS = {
    "adafactor": (lambda params: torch.optim.Adafactor(params, lr=0.02), ["variance"]),
    "prodigy": (lambda params: Prodigy(params, d0=1e-2), ["exp_avg", "exp_avg_sq", "s", "p0"]),
}


def model():
    torch.manual_seed(0)
    return nn.Linear(5, 3)


def write(directory):
    """Runs on two ranks."""
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 100, "deepspeed_ext": {}},
    }
    for kind, (make, keys) in OPTIMIZERS.items():
        engine = deepspeed.initialize(model=model(), optimizer=make, config=config)[0]
        for step in range(3):
            engine.backward(engine(torch.arange(5.0) + step - dist.get_rank()).square().mean())
            engine.step()
        engine.save_checkpoint(directory, kind, save_latest=False)
        state = dsx.full_state_dict(engine)
        for name, param in engine.module.named_parameters():
            state |= {f"{key}/{name}": safe_get_full_optimizer_state(param, key) for key in keys}
        if dist.get_rank() == 0:
            save_file(state, directory / f"{kind}.safetensors")
