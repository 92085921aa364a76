"""``offload_states`` frees the device's memory, and the run goes on exactly."""

import gc
from functools import partial

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum as Kind
from torch.testing import assert_close

import deepspeed_ext as dsx
from tests.support import simulated_device
from tests.support.engines import BF16, adamw, stored_weights
from tests.support.twin import Twin

pytestmark = pytest.mark.every_stage

ROWS = ["layers.1", "embed.weight[3:9]"]


def allocated():
    gc.collect()
    return get_accelerator().memory_allocated()


def trained(**options):
    twin = Twin(["layers.0", *ROWS], **BF16, **options)
    twin.train()
    twin.select(ROWS, "keep")
    twin.train()
    return twin


@pytest.mark.every_stage(2, pin_memory=True)
@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("pin_memory", [True, False])
def test_each_kind_frees_its_bytes_and_gets_them_back(pin_memory, stage):
    twin = trained(keep="none")
    engine, summary = twin.engine, dsx.summary(twin.engine)
    buckets = engine.optimizer.ipg_buckets if stage == 3 else {}
    sizes = {
        Kind.lp_params: summary.weight_bytes,
        Kind.hp_params: summary.master_bytes + summary.kept_bytes // 3,
        Kind.optim_states: summary.moment_bytes + summary.kept_bytes // 3 * 2,
        Kind.lp_grads: summary.gradient_bytes,
        Kind.contiguous_grad_buffer: sum(bucket.buffer.nbytes for bucket in buckets.values()),
    }
    with simulated_device.recording() as record:
        for kinds in (*([kind] for kind in Kind), None):
            before = allocated()
            for _ in range(2):
                engine.offload_states(kinds, pin_memory=pin_memory, non_blocking=True)
            assert before - allocated() == sum(sizes[kind] for kind in kinds or Kind), kinds
            engine.reload_states()
            assert allocated() == before
        twin.select(["layers.0"])
        twin.train()
        engine.destroy()
    assert not record.pinned


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2, simulated=True)
def test_whatever_needs_the_state_gets_it_back(tmp_path):
    twin = trained(gradient_accumulation_steps=2, optimizer=partial(adamw, cls=torch.optim.NAdam))
    engine = twin.engine

    def generate():
        with torch.no_grad():
            assert_close(engine(twin.batch()), twin.reference.model(twin.batch()))
        twin.check(moved=False)

    def in_a_window():
        for micro in range(2):
            engine.backward(engine(twin.batch(micro)))
            engine.offload_states()
            if not micro:
                engine.step()
        twin.finish(twin.expected_gradients(range(2)))

    for action in (
        generate,
        twin.train,
        in_a_window,
        lambda: twin.select(["layers.0", "embed.weight[5:]"]),
        lambda: twin.reset(["embed.weight[6]"]),
        lambda: engine.save_checkpoint(tmp_path),
        lambda: engine.load_checkpoint(tmp_path),
        lambda: twin.edit("embed.weight", lambda weight: weight[7].add_(0.5)),
        twin.train,
    ):
        engine.offload_states()
        action()
    engine.offload_states()
    engine.destroy()
    assert not any(stored_weights(param).is_cpu for param in twin.model.parameters())
