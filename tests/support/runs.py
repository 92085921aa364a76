"""A run with switches and rows whose result does not depend on the world size, and ways to look at its state."""

import copy

import deepspeed
import torch
import torch.distributed as dist

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint.storage.reader import Reader
from deepspeed_ext.compat import local_weights
from tests.support.engines import adamw, assert_same_bits, initialize, make_config, weights
from tests.support.models import Net, build
from tests.support.reference import Reference

BATCHES = 6

# Before this step, switch to this set. In the end there are cohorts of each status, and tensors that lie in several.
SWITCHES = {
    0: (["layers.1", "embed.weight[10:]"], None),
    1: (["layers.1.linear", "layers.2", "embed.weight[3,5:8,11]", "gain"], "keep"),
    2: (["layers.0.linear[2:5]", "embed.weight[::2]", "gain"], "offload"),
    3: (["layers.1", "embed.weight[4:]", "head.bias[-1]", "gain"], "drop"),
    4: (["layers.1.norm", "layers.2.linear", "embed"], "keep"),
}
STEPS = 6


class Counting(Net):
    """Has state outside its parameters, which differs from rank to rank."""

    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("seen", torch.zeros(40, dtype=torch.int64))
        self.register_buffer("scratch", torch.zeros(3), persistent=False)
        self.calls = 0

    def forward(self, tokens):
        self.seen += torch.bincount(tokens.flatten(), minlength=40)
        self.calls += 1
        return super().forward(tokens)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def decay(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], gamma=0.5)


def group_of(param):
    return 0 if len(dsx.full_shape(param)) > 1 else 1


def two_groups(params=()):
    groups = [{"params": []}, {"params": [], "weight_decay": 0.0}]
    for param in params:
        groups[group_of(param)]["params"].append(param)
    return groups


def start(first=("head",), seed=0, make=Counting, optimizer=adamw, scheduler=decay, block=(), zero=(), **top):
    """An engine that trains ``first``; with ``block=None`` it is a plain DeepSpeed engine."""
    model = build(make, seed)
    if first is not None:
        dsx.set_trainable(model, first)
    inner = optimizer(two_groups(param for param in model.parameters() if param.requires_grad or first is None))
    return initialize(model, make_config(block, zero, **top), inner, lr_scheduler=scheduler)


def batch(step, micro=0, rank=0, world_size=1):
    return torch.cat([Net.batch(step, micro, number) for number in range(rank, BATCHES, world_size)])


def step(engine, count=1):
    for _ in range(count):
        for micro in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(batch(engine.global_steps, micro, dist.get_rank(), dist.get_world_size())))
            engine.step()


def advance(engine, until, after_switch=lambda: None):
    """Follow ``SWITCHES``. It stops straight after the switch for step ``until``."""
    while True:
        if engine.global_steps in SWITCHES:
            dsx.set_trainable(engine, *SWITCHES[engine.global_steps])
        after_switch()
        if engine.global_steps == until:
            return
        step(engine)


def unsharded_weights(until=STEPS, optimizer=adamw):
    """Those of the same run in plain PyTorch."""
    model = build(Net).to(batch(0).device)
    params = dict(model.named_parameters())
    reference = Reference(model, optimizer(two_groups()), lambda name: group_of(params[name]))
    scheduler = decay(reference.optimizer)
    for number in range(until):
        if number in SWITCHES:
            reference.select(SWITCHES[number][0], SWITCHES[number][1] or "drop")
        reference.step(reference.gradients([model(batch(number))]))
        scheduler.step()
    return {name: param.detach().cpu() for name, param in params.items()}


def host_weights(engine):
    return {name: tensor.cpu() for name, tensor in weights(engine.module).items()}


def without_padding(param):
    """A copy of this rank's weights. Older releases of DeepSpeed leave the padding of a shard uninitialized."""
    copied = local_weights(param).detach().clone()
    if hasattr(param, "ds_numel"):
        copied[max(param.ds_numel - dist.get_rank(param.ds_process_group) * len(copied), 0) :] = 0
    return copied


def local_state(engine):
    """Everything on this rank that a load may change."""
    zero, module = engine.optimizer, engine.module
    state = zero._job.state
    return copy.deepcopy(
        {
            "shards": {name: without_padding(param) for name, param in module.named_parameters()},
            "flags": {name: param.requires_grad for name, param in module.named_parameters()},
            "other": {key: value for key, value in module.state_dict().items() if key in ("seen", "_extra_state")},
            "trainable": [(tensor.name, part) for tensor, part in state.active.items()],
            "cohorts": [
                [
                    status,
                    c.group,
                    c.steps,
                    c.warming_up,
                    c.rested,
                    [(s.name, rows) for s, rows in c.parts.items()],
                    c.master,
                    c.state.entries,
                ]
                for c, status in state.store.cohorts.items()
            ],
            "groups": [{k: v for k, v in group.items() if k != "params"} for group in zero.optimizer.param_groups],
            "scheduler": engine.lr_scheduler and engine.lr_scheduler.state_dict(),
            "history": zero._job.index.history.record(),
            "schedule": zero._job.schedule_state.record(),
            "scaler": vars(zero.loss_scaler),
            "counters": [engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps],
        }
    )


def assert_identical(actual, expected, where="state"):
    assert type(actual) is type(expected), f"{where}: {actual!r} and {expected!r}"
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_identical(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_identical(*pair, f"{where}[{index}]")
    elif torch.is_tensor(expected):
        assert (actual.shape, actual.device) == (expected.shape, expected.device), where
        assert_same_bits(actual.contiguous(), expected.contiguous(), where)
    else:
        assert actual == expected, f"{where}: {actual!r} and {expected!r}"


def edit(engine, name, change):
    param = engine.module.get_parameter(name)
    with deepspeed.zero.GatheredParameters(param, modifier_rank=0):
        change(param.data)


def on_first_rank(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def file_of(directory, key, rank=0, tag=None):
    reader = Reader.open(directory, tag)
    return reader.folder(rank) / reader.entry(rank, key).file


def flip_byte(path, position=-1):
    """As a failing disk would, and so in every checkpoint that shares the file. A bucket takes only whole files."""
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def flip_byte_of(directory, key, rank=0):
    flip_byte(file_of(directory, key, rank), Reader.open(directory).entry(rank, key).offset)
