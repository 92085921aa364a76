"""What happens on the device and what on the host, on the simulated device."""

from functools import partial
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.utils import safe_get_full_grad, safe_set_full_grad
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaForCausalLM

import deepspeed_ext as dsx
from deepspeed_ext.ops import backend
from tests.support import simulated_device
from tests.support.engines import BF16, OFFLOAD_OPTIMIZER, adamw, device, initialize, make_config, weights
from tests.support.layers import layers, train
from tests.support.models import build
from tests.support.runs import assert_identical
from tests.support.transformers import FAMILIES
from tests.support.twin import Twin

pytestmark = pytest.mark.ranks(2, simulated=True)

OFFLOAD = {"optimizer": partial(adamw, cls=DeepSpeedCPUAdam), "reference_optimizer": adamw, "zero": OFFLOAD_OPTIMIZER}


class Work(TorchDispatchMode):
    """Counts the elements that the host norms or widens, and the bytes that go to the device."""

    def __init__(self):
        super().__init__()
        self.on_host = self.sent = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if name in ("copy_", "_to_copy", "linalg_vector_norm") and (source := args[name == "copy_"]).is_cpu:
            if not result.is_cpu:
                self.sent += source.nbytes * (source.is_floating_point() and source.dim())
            elif name == "linalg_vector_norm" or (source.dtype, result.dtype) == (torch.bfloat16, torch.float32):
                self.on_host += source.numel()
        return result


@pytest.mark.parametrize("accumulation", [1, 2])
def test_under_offload_the_host_neither_norms_nor_widens_and_sends_16_bits_back(accumulation):
    twin = Twin(["layers.1", "embed.weight[2:11]"], **OFFLOAD, **BF16, gradient_accumulation_steps=accumulation)
    twin.train()
    with Work() as in_backward:
        for micro in range(accumulation):
            if micro:
                twin.engine.step()
            twin.engine.backward(twin.engine(twin.batch(micro)))
    with Work() as in_step:
        twin.engine.step()
    assert (in_backward.on_host, in_step.on_host) == (0, 0)
    assert in_step.sent == dsx.summary(twin.engine).master_bytes // 2


def test_under_offload_a_gradient_that_changes_after_backward_is_the_one_that_counts():
    twin = Twin(["layers.1", "embed.weight[2:11]"], **OFFLOAD)
    twin.engine.backward(twin.engine(twin.batch()))
    param, expected = twin.params["embed.weight"], twin.expected_gradients()
    safe_set_full_grad(param, 3 * safe_get_full_grad(param))
    expected["embed.weight"] *= 3
    twin.finish(expected)
    twin.engine.backward(twin.engine(twin.batch(1)))
    twin.engine.optimizer.zero_grad()
    twin.train()


def test_pinned_memory_that_a_switch_frees_goes_back_to_the_system():
    config = make_config({"trainable": ["0"]}, OFFLOAD_OPTIMIZER)
    with simulated_device.recording() as record:
        engine = initialize(layers(), config, OFFLOAD["optimizer"])
        dsx.set_trainable(engine, ["1"])
        assert "empty host cache" not in record.log  # the buffers have the same sizes, and are used again
        for patterns in (["2", "3"], ["3.bias"]):
            record.log.clear()
            dsx.set_trainable(engine, patterns)
            assert record.log[-1] == "empty host cache"
            assert sum(storage.nbytes() for storage in record.pinned) == dsx.summary(engine).state_bytes
        engine.destroy()


class KeepsScalarsOnBothSides(torch.optim.SGD):
    def step(self):
        for param in (param for group in self.param_groups for param in group["params"]):
            self.state[param].setdefault("step", torch.zeros((), device=param.device)).add_(1)
            self.state[param].setdefault("decay", torch.ones(())).mul_(0.5)
        super().step()


@pytest.mark.parametrize(
    "make",
    [torch.optim.NAdam, torch.optim.ASGD, torch.optim.RAdam, KeepsScalarsOnBothSides],
    ids=lambda cls: cls.__name__,
)
def test_a_resume_puts_each_scalar_where_the_optimizer_had_it(make, tmp_path):
    def places(engine):
        return [{key: value.device for key, value in state.items()} for state in engine.basic_optimizer.state.values()]

    unbroken, resumed = (initialize(layers(), make_config(), make) for _ in range(2))
    train(unbroken, 2)
    unbroken.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    assert places(resumed) == places(unbroken)
    for engine in (unbroken, resumed):
        train(engine)
    assert_identical(weights(resumed.module), weights(unbroken.module))


@pytest.mark.parametrize("how", ["start-up", "switch", "load"])
def test_under_offload_both_kernels_are_ready_on_every_rank_before_the_first_step(how, tmp_path):
    def start(patterns):
        return initialize(layers(), make_config({"trainable": patterns}, OFFLOAD_OPTIMIZER), OFFLOAD["optimizer"])

    rows = ["0.weight[0]"]  # only rank 0 holds any
    start(rows).save_checkpoint(tmp_path)
    with mock.patch.dict(backend._backends, clear=True):
        engine = start(rows if how == "start-up" else ["1"])
        if how == "switch":
            dsx.set_trainable(engine, rows)
        elif how == "load":
            engine.load_checkpoint(tmp_path)
        assert set(backend._backends) == {"cpu", device().type}


def test_hub_kernels_are_chosen_again_once_the_model_is_on_its_device(tmp_path):
    chosen_for = []

    def choose(model, *_, **__):
        model._use_kernels = True
        chosen_for.append(model.device.type)

    build(FAMILIES["llama"]).save_pretrained(folder := tmp_path / str(dist.get_rank()))
    dist.barrier()
    with (
        mock.patch.object(LlamaForCausalLM, "set_use_kernels", choose),
        deepspeed.zero.Init(config_dict_or_path=make_config()),
    ):
        dsx.hf.from_pretrained(LlamaForCausalLM, folder.with_name("0"))
    assert chosen_for == ["cpu", device().type]
