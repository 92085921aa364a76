"""Rarer DeepSpeed features whose maths differs from plain PyTorch's, compared with DeepSpeed after a switch."""

from functools import partial

import pytest
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.compat import is_before
from tests.support.engines import (
    BF16,
    OFFLOAD_OPTIMIZER,
    adamw,
    device,
    initialize,
    make_config,
    raises_everywhere,
    train_step,
    weights,
)
from tests.support.models import Block, Net, build
from tests.support.versions import NEEDS_FP32_MODULES

pytestmark = pytest.mark.every_stage


class KeepsNorms(Net):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.forward = partial(self.with_fp32_norm, layer)

    @staticmethod
    def with_fp32_norm(layer: Block, hidden):
        return hidden + layer.linear(layer.norm(hidden.float()).to(hidden.dtype))


def compare_with_deepspeed(make=Net, optimizer=adamw, mpu=None, **options):
    """The first set lacks the norms, so that the switch may need a gradient buffer and a bucket of another dtype."""
    ours = initialize(build(make), make_config({"trainable": ["head"]}, **options), optimizer, mpu=mpu)
    dsx.set_trainable(ours, ["layers"])
    model = build(make)
    model.requires_grad_(False).layers.requires_grad_(True)
    plain = initialize(model, make_config(None, **options), optimizer, mpu=mpu)
    start = weights(model)
    for step in range(3):
        for engine in (ours, plain):
            train_step(engine, step)
        assert_close(weights(ours.module), weights(model), atol=1e-6, rtol=0)
    assert not torch.equal(start["layers.0.norm.bias"], weights(model)["layers.0.norm.bias"])
    return ours


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_torch_autocast():
    compare_with_deepspeed(torch_autocast={"enabled": True, "dtype": "bfloat16"})


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
@NEEDS_FP32_MODULES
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


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2, fresh=True)
def test_sequence_parallel_groups():
    """The ranks of a sequence add their gradients up."""
    if is_before("0.20.2"):
        with raises_everywhere(dsx.UnsupportedError, "sequence parallelism by mesh_param"):
            initialize(build(), make_config(), mesh_param=(1, 2))
        return
    engine, model = initialize(build(), make_config(), mesh_param=(1, 2)), build().to(device())
    optimizer = adamw(model.parameters())
    for step in range(3):
        train_step(engine, step)
        optimizer.zero_grad()
        sum(model(model.batch(step, 0, rank)) for rank in range(2)).backward()
        optimizer.step()
        assert_close(weights(engine.module), weights(model), atol=1e-6, rtol=0)


@pytest.mark.stages(3, 2)
@pytest.mark.ranks(2, fresh=True)
def test_the_groups_of_ulysses():
    parallel_state_sp.initialize_sequence_parallel(2)
    assert compare_with_deepspeed(mpu=parallel_state_sp).sequence_parallel_size == 2
