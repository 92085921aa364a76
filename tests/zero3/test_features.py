"""Rarer DeepSpeed features whose maths differs from plain PyTorch's, compared with DeepSpeed after a switch."""

from functools import partial

import pytest
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from torch.testing import assert_close

import deepspeed_ext as dsx
from tests.support.engines import BF16, OFFLOAD_OPTIMIZER, adamw, initialize, make_config, train_step, weights
from tests.support.models import Block, Net, build

pytestmark = pytest.mark.every_stage


class KeepsNorms(Net):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.forward = partial(self.with_fp32_norm, layer)

    @staticmethod
    def with_fp32_norm(layer: Block, hidden):
        return hidden + layer.linear(layer.norm(hidden.float()).to(hidden.dtype))


def compare_with_deepspeed(make=Net, optimizer=adamw, arguments=(), **options):
    """The first set lacks the norms, so that the switch may need a gradient buffer and a bucket of another dtype."""
    ours = initialize(build(make), make_config({"trainable": ["head"]}, **options), optimizer, **dict(arguments))
    dsx.set_trainable(ours, ["layers"])
    model = build(make)
    model.requires_grad_(False).layers.requires_grad_(True)
    plain = initialize(model, make_config(None, **options), optimizer, **dict(arguments))
    start = weights(model)
    for step in range(3):
        for engine in (ours, plain):
            train_step(engine, step)
        assert_close(weights(ours.module), weights(model), atol=1e-6, rtol=0)
    assert not torch.equal(start["layers.0.norm.bias"], weights(model)["layers.0.norm.bias"])
    return ours


@pytest.mark.ranks(2)
def test_torch_autocast():
    compare_with_deepspeed(torch_autocast={"enabled": True, "dtype": "bfloat16"})


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
def test_modules_kept_in_fp32():
    engine = compare_with_deepspeed(KeepsNorms, data_types={"keep_in_fp32_modules": ["norm"]}, **BF16)
    assert {param.dtype for param in engine.parameters()} == {torch.float32, torch.bfloat16}


@pytest.mark.stages(3, 2)
@pytest.mark.ranks(2)
def test_bf16_masters():
    engine = compare_with_deepspeed(
        optimizer=partial(adamw, cls=DeepSpeedCPUAdam),
        zero=OFFLOAD_OPTIMIZER,
        bf16={"enabled": True, "bf16_master_weights_and_grads": True},
    )
    summary = dsx.summary(engine)
    assert summary.moment_bytes == 4 * summary.master_bytes


@pytest.mark.ranks(2, fresh=True)
def test_sequence_parallel_groups():
    engine = compare_with_deepspeed(arguments={"mesh_param": (1, 2)})
    assert engine.sequence_parallel_size == 2
