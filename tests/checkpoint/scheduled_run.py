"""The run that wrote fixtures/release-dabce6c, in format 2, with the package as it was at that commit.

Every release must resume from those files, so they are never written again. The model and the arithmetic are those of
``released_run``. This run adds what format 2 added: a schedule, a warm-up, and a scheduler that holds objects. It gives
every key whose default could change.
"""

import dataclasses
import enum

import deepspeed
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import deepspeed_ext as dsx
from tests.checkpoint import released_run

FIXTURE = released_run.FIXTURE.with_name("release-dabce6c")
CLIENT_STATE = {"epoch": 2}
SCHEDULED_AT, SAVED_AT, LAST_STEP = 2, 5, 11

BLOCK = {
    "trainable": ["dropped", "steady"],
    "on_freeze": "keep",
    "drop_rounding": "nearest",
    "lr_scale": {"kept": 0.5},
    "thaw_warmup_steps": 2,
}
SCHEDULE = {
    "type": "badam",
    "every": 2,
    "order": "ascending",
    "blocks": [["parked"], ["kept"], ["embed.weight[1:3,5]"]],
    "always": ["steady"],
}


class Pace(enum.Enum):
    FAST = 1.0
    SLOW = 0.5


@dataclasses.dataclass
class Count:
    steps: int = 0


class Halving(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.pace, self.count, self.rate = Pace.FAST, Count(), lambda steps: 2.0 ** -(4 + steps // 8)
        super().__init__(optimizer)

    def get_lr(self):
        self.count.steps += 1
        self.pace = Pace.SLOW if self.count.steps == 4 else self.pace
        return [self.rate(self.count.steps) * self.pace.value]


def start(stage):
    model = released_run.Model()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100, "deepspeed_ext": dict(BLOCK)},
    }
    optimizer = torch.optim.Adamax(model.parameters(), betas=(0.75, 0.875), weight_decay=2**-3)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=Halving, config=config)[0]


def train(engine, until):
    while engine.global_steps < until:
        if engine.global_steps == SCHEDULED_AT:
            dsx.set_schedule(engine, SCHEDULE)
        engine.backward(engine())
        engine.step()


def resume(engine):
    """The first step trains the saved set, and the schedule takes over after it."""
    train(engine, SAVED_AT + 1)
    dsx.set_schedule(engine, SCHEDULE)
    train(engine, LAST_STEP)


def write(directory):
    """Runs on two ranks. It saves in the middle of an unbroken run, and records that run's state then and later."""
    unbroken, stopped = start(stage=2), start(stage=2)
    train(unbroken, SAVED_AT)
    unbroken.save_checkpoint(directory, client_state=CLIENT_STATE)
    train(unbroken, LAST_STEP)
    # Reading kept state takes a thaw, which would disturb the unbroken run.
    train(stopped, SAVED_AT)
    dsx.set_schedule(stopped, None)
    dsx.set_trainable(stopped, ["embed.weight[1:3,5]", "dropped", "kept", "parked", "steady"])
    for name, engine in {"expected": stopped, "continued": unbroken}.items():
        state = released_run.whole_state(engine)
        if dist.get_rank() == 0:
            save_file(state, directory / f"{name}.safetensors")
