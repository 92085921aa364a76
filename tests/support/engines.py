"""Small helpers around real engines."""

import contextlib
import copy
import warnings

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

import deepspeed_ext as dsx
from tests.support import ranks

_engines = []

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 2, "hysteresis": 1}}
OFFLOAD_OPTIMIZER = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
OFFLOAD_PARAM = {"offload_param": {"device": "cpu", "pin_memory": True}}


def device():
    return torch.device(get_accelerator().current_device_name())


def make_config(block=(), zero=(), **top):
    """A config of the test's stage, which really shards a tiny model. With ``block=None`` it is plain DeepSpeed's."""
    section = {
        "stage": ranks.stage,
        "reduce_bucket_size": 150,
        "stage3_prefetch_bucket_size": 100,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 200,
        **dict(zero),
    }
    if block is not None:
        section["deepspeed_ext"] = dict(block)
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    return copy.deepcopy({**config, "zero_optimization": section, **top})


def adamw(params, cls=torch.optim.AdamW):
    # At the default eps, rounding in near-zero gradients grows until it hides real faults.
    return cls(params, lr=1e-2, eps=1e-3, weight_decay=0.1)


def initialize(model, config, optimizer=adamw, **arguments):
    """``deepspeed.initialize``; the engine is destroyed when the test ends."""
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, **arguments)
    _engines.append(engine)
    return engine


def keep_alive(engine):
    """Let the engine outlive the call that made it. The caller destroys it."""
    _engines.remove(engine)


def destroy_engines():
    while _engines:
        _engines.pop().destroy()


def train_step(engine, seed=0):
    for micro in range(engine.gradient_accumulation_steps()):
        engine.backward(engine(engine.module.batch(seed, micro, dist.get_rank())))
        engine.step()


def gather_shards(shards):
    """Whole tensors from (parameter, shard) pairs, in one collective. Unlike ``GatheredParameters`` it only reads."""
    if not shards:
        return []
    local = torch.cat([shard.to(device(), torch.float32) for _, shard in shards])
    parts = [torch.empty_like(local) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, local)
    columns = torch.stack(parts).split([shard.numel() for _, shard in shards], dim=1)
    return [
        column.flatten()[: dsx.full_shape(param).numel()].view(dsx.full_shape(param)).to(shard.dtype, copy=True)
        for (param, shard), column in zip(shards, columns, strict=True)
    ]


def weights(module):
    """Whole copies. Where every rank has whole weights, it checks that they are the same on all."""
    params = dict(module.named_parameters())
    if is_partitioned(module):
        return dict(zip(params, gather_shards([(param, param.ds_tensor) for param in params.values()]), strict=True))
    copies = {name: param.detach().to(device(), copy=True) for name, param in params.items()}
    own = torch.cat([weight.flatten().view(torch.uint8) for weight in copies.values()])
    highest = own.clone()
    dist.all_reduce(highest, op=dist.ReduceOp.MAX)
    assert torch.equal(own, highest), "the ranks' weights differ"
    return copies


def is_partitioned(module):
    return hasattr(next(module.parameters()), "ds_id")


def stored_weights(param):
    """What this rank keeps of a parameter, flat. A write to it leaves no trace."""
    return param.ds_tensor.data if hasattr(param, "ds_tensor") else param.data.view(-1)


def optimizer_class(engine):
    return dsx.DynamicStage3Optimizer if engine.zero_optimization_stage() == 3 else dsx.DynamicZeroOptimizer


def trainable_names(target):
    return [tensor.name for tensor in dsx.summary(target).trainable]


def assert_same_bits(actual, expected, what=""):
    assert actual.dtype == expected.dtype, what
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(actual.element_size(), torch.uint8)
    assert torch.equal(actual.view(bits), expected.view(bits)), what


@contextlib.contextmanager
def raises_everywhere(kind, match):
    """The block raises this error, with the very same message, on every rank."""
    with pytest.raises(kind, match=match) as caught:
        yield
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, (caught.type, str(caught.value)))
    assert len(set(messages)) == 1, messages


@contextlib.contextmanager
def our_warnings():
    """Yields a list that holds the messages of the package's warnings once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is dsx.DeepSpeedExtWarning]
