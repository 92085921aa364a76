"""A ``Backend`` for one process and whole weights. With it the core runs without a process group, and without ZeRO."""

from types import SimpleNamespace

import torch

from deepspeed_ext.config.block import parse_block
from deepspeed_ext.distributed.shard_math import Partition
from deepspeed_ext.state.shard import Shard
from deepspeed_ext.state.trainable_state import StateOptions
from deepspeed_ext.switching.startup import plan_startup
from deepspeed_ext.training.job import TrainingJob


class WholeShard(Shard):
    @property
    def weights(self):
        return self.param.detach().view(-1)[self.start : self.stop]


class WholeWeights:
    group = None
    forward_communicates = True
    state_options = StateOptions(device=torch.device("cpu"))

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.published = []

    def shard(self, info, param):
        return WholeShard(info, param, Partition(0, 1))

    def publish_weights(self, rows):
        self.published += [shard.name for shard in rows]

    def describe_passes(self):
        return {}

    def has_stale_weights(self):
        return False

    def _nothing_to_do(self, *_):
        """The gradients stay in ``param.grad`` until ``backward`` below moves them."""

    suspend = reduce_into = follow_model = wait_for_gradients = trust_weights = _nothing_to_do


def start_job(model, make_optimizer, **block):
    engine = SimpleNamespace(module=model, global_steps=0, global_rank=1, seq_data_parallel_group=None)
    optimizer = make_optimizer([{"params": []}])
    optimizer.param_groups[0]["params"] = [param for param in model.parameters() if param.requires_grad]
    startup = plan_startup(engine, optimizer, parse_block(block))
    optimizer.param_groups[0]["params"] = []
    job = TrainingJob(engine, WholeWeights(optimizer), startup)
    job.start(startup)
    return job


def backward(job, loss):
    job.switcher.restore_scheduled_flags()
    loss.backward()
    slots = job.state.slots
    for shard, slot in slots.by_shard.items():
        if shard.param not in job.window.received:
            slot.zero_()
        if shard.param.grad is not None:
            slots.write(shard, slots.read(shard, shard.info.all_rows, "cpu") + shard.param.grad.view(-1))
            job.window.receive([shard.param])
            shard.param.grad = None


@torch.no_grad()
def step(job):
    if job.auto_refresh.before_step():
        job.state.updater.update(1.0)
    job.auto_refresh.after_step()
    job.engine.global_steps += 1
