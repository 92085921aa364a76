"""However a weight changes, the next forward uses its new value."""

import copy
import gc
from functools import partial
from itertools import count
from unittest import mock

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_set_full_fp32_param, safe_set_local_fp32_param
from torch.testing import assert_close

import deepspeed_ext as dsx
from benchmarks.traffic import Traffic
from deepspeed_ext import compat
from deepspeed_ext.state.checksums import Checksums
from tests.backends.sharded.gathering.support import NO_REUSE, traffic_of
from tests.backends.sharded.gathering.test_layers import Stack
from tests.support.engines import BF16, OFFLOAD_PARAM, device, initialize, make_config, train_step, weights
from tests.support.failures import attempt_switch
from tests.support.models import Net, build, own_batch, seeded
from tests.support.transformers import FAMILIES, VOCABULARY, collate, samples
from tests.support.twin import Twin
from tests.support.versions import NEEDS_TINY_HPZ

ALL = {"trainable": ["layers.1"], "keep_gathered": "all"}


def frozen(engine):
    return engine.module.layers[0].linear.weight


def trainable(engine):
    return engine.module.layers[1].linear.weight


def on_the_last_rank(write):
    return lambda engine, _: write(engine) if dist.get_rank() == dist.get_world_size() - 1 else None


def in_gathered_parameters(engine, _):
    with deepspeed.zero.GatheredParameters([frozen(engine), trainable(engine)], modifier_rank=0):
        frozen(engine).data.mul_(2)
        trainable(engine).data.mul_(2)


def load_checkpoint(engine, folder):
    engine.save_checkpoint(folder)
    in_gathered_parameters(engine, folder)
    train_step(engine)
    engine(own_batch(engine.module))
    engine.load_checkpoint(folder)


def while_offloaded(engine, _):
    engine.offload_states()
    frozen(engine).ds_tensor.data.mul_(2)
    engine.reload_states()


WRITES = {
    "GatheredParameters": in_gathered_parameters,
    "safe_set_full": lambda engine, _: safe_set_full_fp32_param(trainable(engine), torch.ones(7, 7, device=device())),
    "safe_set_local": on_the_last_rank(lambda e: safe_set_local_fp32_param(trainable(e), trainable(e).ds_tensor * 2.0)),
    "load_checkpoint": load_checkpoint,
    "load_full_state_dict": lambda engine, _: dsx.load_full_state_dict(engine, build(seed=1).state_dict()),
    "offload_states": while_offloaded,
    "a shard": on_the_last_rank(lambda engine: frozen(engine).ds_tensor.neg_()),
    "a shard's data": on_the_last_rank(lambda engine: frozen(engine).ds_tensor.data.neg_()),
    "a shard replaced": on_the_last_rank(lambda e: setattr(frozen(e).ds_tensor, "data", frozen(e).ds_tensor * 2)),
}
SETUPS = {"kept": {}, "offloaded": OFFLOAD_PARAM, "persistent": {"stage3_param_persistence_threshold": 1000}}


def loss_from_the_shards(engine, make=Net):
    plain = build(make).to(device(), next(engine.parameters()).dtype)
    plain.load_state_dict(weights(engine.module))
    return plain(own_batch(plain)).detach()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("write", WRITES)
def test_a_forward_after_a_write(write, tmp_path):
    for index, zero in enumerate(SETUPS.values()):
        if zero is OFFLOAD_PARAM and write == "offload_states":  # DeepSpeed refuses that
            continue
        for training in (True, False):
            engine = initialize(build(), make_config(ALL, zero))
            train_step(engine)
            before = engine(own_batch(engine.module)).detach()
            WRITES[write](engine, tmp_path / f"{index}{training}")
            with torch.set_grad_enabled(training):
                after = engine(own_batch(engine.module)).detach()
            assert_close(after, loss_from_the_shards(engine))
            assert (after == before) == (write == "load_checkpoint")


@pytest.mark.ranks(2)
def test_a_submodule_that_is_called_directly_and_only_the_changed_tensor_is_gathered():
    engine = initialize(build(), make_config(ALL))
    engine(own_batch(engine.module))
    engine.optimizer.zero_grad()
    WRITES["a shard's data"](engine, None)
    with Traffic() as traffic:
        output = engine.module.layers[0].linear(torch.eye(7, device=device()))
    now = weights(engine.module)
    assert_close(output, now["layers.0.linear.weight"].T + now["layers.0.linear.bias"])
    assert traffic.gathers == [4 * 50]


@pytest.mark.ranks(2)
def test_what_plain_deepspeed_discards_does_not_reach_a_kept_copy():
    def make():
        model = Net()
        model.embed.max_norm = 0.5  # it scales the rows that it looks up, in place
        return model

    engine = initialize(build(make), make_config(ALL))
    with torch.no_grad():
        engine(own_batch(engine.module))
        engine.module.embed.max_norm = None
        with deepspeed.zero.GatheredParameters(frozen(engine)):
            frozen(engine).zero_()
        assert_close(engine(own_batch(engine.module)), loss_from_the_shards(engine))


@pytest.mark.ranks(2)
def test_stochastic_rounding():
    engine = initialize(build(), make_config(ALL | {"drop_rounding": "stochastic"}, **BF16))
    train_step(engine)
    with torch.no_grad():
        before = engine(own_batch(engine.module))
        dsx.set_trainable(engine, ["head"])
        after = engine(own_batch(engine.module))
        assert before != after == loss_from_the_shards(engine)


@pytest.mark.ranks(2)
def test_a_resize_and_an_adapter_merge():
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build(FAMILIES["llama"]), lora)
    plain, batch = copy.deepcopy(model).to(device()), collate(samples("llama", 2), device())
    engine = initialize(model, make_config({"keep_gathered": "all"}))
    with torch.no_grad():
        engine(**batch)
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            model.merge_adapter()
        assert_close(engine(**batch).logits, plain(**batch).logits)
        dsx.hf.resize_token_embeddings(engine, VOCABULARY + 2)
        logits = engine(**batch).logits
    assert logits.shape[-1] == VOCABULARY + 2
    assert_close(logits[..., :VOCABULARY], plain(**batch).logits)
    assert dsx.summary(engine).gathered_bytes == 4 * dsx.num_parameters(engine)


@pytest.mark.ranks(2)
def test_a_kept_embedding_that_outgrows_the_budget_leaves_it():
    model, batch = build(FAMILIES["llama"]), collate(samples("llama", 2), device())
    budget = sum(param.nbytes for param in model.parameters())
    engine = initialize(model, make_config({"trainable": ["model.layers.1"], "keep_gathered": budget}))
    assert "model.embed_tokens.weight" in dsx.summary(engine).gathered
    dsx.hf.resize_token_embeddings(engine, 2000)
    with torch.no_grad():
        engine(**batch)
    after = dsx.summary(engine)
    assert "model.embed_tokens.weight" not in after.gathered and 0 < after.gathered_bytes <= budget


@pytest.mark.ranks(2)
def test_a_switch_that_fails_on_one_rank_after_the_other_has_chosen_what_to_keep():
    twin = Twin(["layers.5"], Stack, zero=NO_REUSE, keep="half")
    for nth in count(1):
        twin.train(2)
        if attempt_switch(twin, ["embed", "layers.0"], None, nth) is None:
            break
    assert nth > 1


@pytest.mark.ranks(2, simulated=True)
def test_the_copies_take_the_budget_and_leave_when_asked_on_one_rank_too():
    wide, matrix = partial(Stack, width=256), 4 * 256**2

    def allocated():
        gc.collect()
        return get_accelerator().memory_allocated()

    def resting_bytes(budget):
        before = allocated()
        # Its copies are views of one buffer.
        zero = {"stage3_use_all_reduce_for_fetch_params": compat.fetches_by_all_reduce_correctly()}
        engine = initialize(build(wide), make_config(ALL | {"keep_gathered": budget}, zero))
        train_step(engine)
        with torch.no_grad():
            engine(own_batch(engine.module))
        return engine, allocated() - before

    resting_bytes(0)  # the first engine allocates what all later ones share
    _, without = resting_bytes(0)
    engine, size = resting_bytes(3 * matrix)
    kept = dsx.summary(engine).gathered_bytes
    assert 2 * matrix < kept <= 3 * matrix and kept <= size - without < 1.1 * kept  # the rest is checksums
    if dist.get_rank() == 0:
        before = allocated()
        engine.empty_partition_cache()
        assert before - allocated() == size - without
    assert_close(engine(own_batch(engine.module)).detach(), loss_from_the_shards(engine, wide))


# DeepSpeed keeps hpZ's groups for the life of the process.
@pytest.mark.ranks(4, fresh=True)
@NEEDS_TINY_HPZ
def test_under_hpz_frozen_weights_cross_between_nodes_once():
    def crossing(action):
        found = traffic_of(action).collectives
        return sum(one.bytes for one in found if "allgather" in one.name and one.ranks == 4)

    for budget in (0, 600):
        config = make_config(ALL | {"keep_gathered": budget}, NO_REUSE | {"zero_hpz_partition_size": 2})
        step = partial(train_step, engine := initialize(build(), config))
        step()
        layer = 16 * sum(param.ds_tensor.numel() for param in engine.module.layers[1].parameters())
        assert crossing(step) == layer
        kept = dsx.summary(engine).gathered
        dsx.set_trainable(engine, ["layers.2"])
        # A kept weight has no copy on the node, so what starts or stops being kept crosses once more.
        changed = set(kept) ^ set(dsx.summary(engine).gathered)
        assert bool(changed) == bool(budget)
        extra = 16 * sum(engine.module.get_parameter(name).ds_tensor.numel() for name in changed)
        assert [crossing(step), crossing(step)] == [layer + extra, layer]
        WRITES["a shard's data"](engine, None)
        step()
        assert_close(engine(own_batch(engine.module)).detach(), loss_from_the_shards(engine))


@pytest.mark.ranks(1, simulated=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("batch_bytes", [1 << 26, 1 << 19], ids=["with others", "too large for that"])
def test_checksums_notice_small_and_symmetric_changes_in_bounded_memory(dtype, batch_bytes):
    def swap(values, one, other, length):
        values[one : one + length], values[other : other + length] = (
            values[other : other + length].clone(),
            values[one : one + length].clone(),
        )

    changes = [
        *(lambda values, at=at: values[at:][:1].view(torch.uint8)[:1].add_(1) for at in (0, 1, 77_777, -1)),
        *(lambda values, step=step: values[1::step].neg_() for step in (1, 2, 4, 64)),
        *(partial(swap, one=512, other=512 + apart, length=64) for apart in (64, 2 * 1021, 4 * 1021)),
    ]
    for where in ("cpu", device()):
        values = torch.randn(400_001, generator=seeded(0)).to(where, dtype)[1:]  # not aligned
        values[5] = float("nan")
        others = {"b": values.clone(), "small": values[:9].clone(), "empty": values[:0]}
        checksums = Checksums()
        with mock.patch("deepspeed_ext.state.checksums._BATCH_BYTES", batch_bytes):
            for change in changes:
                checksums.record({"a": values})
                checksums.record(others)
                before = get_accelerator().memory_allocated()
                get_accelerator().reset_peak_memory_stats()
                assert checksums.compare({"a": values, "new": values, **others}).changed() == {"new"}
                assert get_accelerator().max_memory_allocated() - before < batch_bytes
                assert not checksums.compare({"a": values, **others}).anything
                change(values)
                comparison = checksums.compare({**others, "a": values})
                assert comparison.anything and comparison.changed() == {"a"}
