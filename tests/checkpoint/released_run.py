"""The run that wrote fixtures/release-0.1.0, with the package as it was at commit ae02307.

Every release must resume from those files, so they are never written again. This module depends on no other test
code, so that the run stays the one that was saved.

The run gives the same bits on any CPU, and on one rank or two. The model works element by element, so no gradient is
a sum whose order could vary, and all ranks see the same data. Adamax has moments and a bias correction but takes no
square root. Each factor that a fused multiply-add could apply is a power of two, so fusing changes nothing.
"""

from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import save_file
from torch import nn

import deepspeed_ext as dsx

FIXTURE = Path(__file__).parent / "fixtures" / "release-0.1.0"
CLIENT_STATE = {"epoch": 1}
SAVED_AT, LAST_STEP = 4, 9
SHAPE = (7, 3)

# The selection and the on_freeze policy of the switch that comes before each of these steps.
SWITCHES = {
    1: (["embed.weight[1:3,5]", "kept", "parked", "steady"], "drop"),
    2: (["embed.weight[1:3,5]", "kept", "steady"], "offload"),
    3: (["embed.weight[1:6]", "steady"], "keep"),
    6: (["embed.weight[2:]", "kept", "parked", "dropped"], "drop"),
}


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(SHAPE))

    def forward(self, hidden):
        return hidden * self.weight


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(*SHAPE)
        self.base, self.dropped, self.kept, self.parked, self.steady = (Scale() for _ in range(5))
        self.register_buffer("calls", torch.zeros(1, dtype=torch.int64))
        for number, param in enumerate(self.parameters()):
            param.data.copy_(((torch.arange(param.numel()) * 5 + number) % 11 + 11).view(SHAPE) / 16)

    def forward(self):
        self.calls += 1
        tokens = torch.arange(SHAPE[0], device=self.calls.device)
        hidden = self.steady(self.parked(self.kept(self.dropped(self.base(self.embed(tokens))))))
        error = hidden.float() - ((tokens + self.calls) % 4).unsqueeze(1)
        return (error * error).sum()


def start():
    model = Model()
    dsx.set_trainable(model, ["dropped", "kept", "parked"])
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 100, "deepspeed_ext": {"drop_rounding": "stochastic"}},
    }
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.Adamax(params, lr=2**-4, betas=(0.75, 0.875), weight_decay=2**-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def train(engine, until):
    while engine.global_steps < until:
        if engine.global_steps in SWITCHES:
            dsx.set_trainable(engine, *SWITCHES[engine.global_steps])
        engine.backward(engine())
        engine.step()


def whole_state(engine):
    """Returns the weights and the buffer, and the masters and moments of what trains."""
    state = {f"weight/{name}": tensor for name, tensor in dsx.full_state_dict(engine).items()}
    for name, param in engine.module.named_parameters():
        if param.requires_grad:
            state[f"master/{name}"] = safe_get_full_fp32_param(param).cpu()
            for key in ("exp_avg", "exp_inf"):
                state[f"{key}/{name}"] = safe_get_full_optimizer_state(param, key).cpu()
    return state


def write(directory):
    """Runs on two ranks. It saves in the middle of an unbroken run, and records that run's state then and later."""
    unbroken, stopped = start(), start()
    train(unbroken, SAVED_AT)
    unbroken.save_checkpoint(directory, client_state=CLIENT_STATE)
    train(unbroken, LAST_STEP)
    # Reading kept state takes a thaw, which would disturb the unbroken run.
    train(stopped, SAVED_AT)
    dsx.set_trainable(stopped, ["embed.weight[1:6]", "kept", "parked", "steady"])
    for name, state in {"expected": whole_state(stopped), "continued": whole_state(unbroken)}.items():
        if dist.get_rank() == 0:
            save_file(state, directory / f"{name}.safetensors")
