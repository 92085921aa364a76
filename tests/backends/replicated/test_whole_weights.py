"""What scripts do with whole weights and their gradients, and cannot do at stage 3."""

import io
from functools import partial

import deepspeed
import pytest
import torch
from deepspeed.moe.layer import MoE
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import deepspeed_ext as dsx
from tests.support.engines import (
    BF16,
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    device,
    initialize,
    make_config,
    our_warnings,
    raises_everywhere,
    train_step,
    weights,
)
from tests.support.models import Net, TwoLayers, build, own_batch
from tests.support.transformers import FAMILIES, VOCABULARY, collate, samples
from tests.support.twin import Twin

pytestmark = pytest.mark.stages(0, 1, 2)


class Custom(dsx.DynamicZeroOptimizer):
    pass


def beside_plain_deepspeed(script, make=TwoLayers, **options):
    def observe(block):
        model = build(make)
        next(model.parameters()).requires_grad_(False)
        engine = initialize(model, make_config(block, **options))
        return [*script(engine), weights(model)]

    assert_close(observe({}), observe(None), atol=1e-6, rtol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [{"gradient_clipping": 0.1}, {"gradient_allreduce_op": "sum"}, {"managed_gradient_accumulation": False}],
    ids=["clipping", "sum", "unmanaged"],
)
def test_an_empty_block_changes_nothing(options):
    def script(engine):
        for seed in range(4):
            engine.backward(engine(own_batch(engine.module, seed)))
            engine.step()
            yield engine.global_steps

    beside_plain_deepspeed(script, gradient_accumulation_steps=2, **options)


@pytest.mark.ranks(2)
def test_zero_grad_before_every_micro_batch_is_as_in_deepspeed():
    def script(engine):
        for seed in range(4):
            engine.optimizer.zero_grad()
            engine.backward(engine(own_batch(engine.module, seed)))
            engine.step()
            yield engine.global_steps

    beside_plain_deepspeed(script, gradient_accumulation_steps=2)


@pytest.mark.stages(0)
@pytest.mark.ranks(2)
def test_tracing_and_exporting_leave_the_state_alone():
    engine = initialize(build(TwoLayers), make_config())
    train_step(engine)
    torch.jit.trace(engine.module, own_batch(engine.module))
    torch.export.export(engine.module, (own_batch(engine.module),))
    train_step(engine)
    assert {tensor.steps for tensor in dsx.summary(engine).trainable} == {(2,)}


@pytest.mark.stages(0, 2, 3)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("stand_in", [torch.clone, nn.Parameter], ids=["tensors", "parameters"])
def test_a_functional_call_is_no_change_to_the_model(stand_in):
    twin = Twin(["layers.1", "head.weight[:2]"])
    twin.train()
    teacher = {name: stand_in(2 * weight) for name, weight in weights(twin.model).items()}
    losses = [functional_call(model, teacher, twin.batch()) for model in (twin.model, twin.reference.model)]
    assert_close(*losses)
    twin.train()


@pytest.mark.stages(1, 2)
@pytest.mark.ranks(2)
def test_the_optimizers_methods_give_what_deepspeeds_give():
    def script(engine):
        zero = engine.optimizer
        zero.set_lr(0.02)
        engine.backward(engine(own_batch(engine.module)))
        yield [zero.get_lr(), zero.cur_scale, zero.has_overflow(), float(zero.scaled_global_norm())]
        yield safe_get_full_grad(engine.module.second.weight)
        engine.step()
        yield [float(engine.get_global_grad_norm()), safe_get_full_fp32_param(engine.module.second.weight)]
        zero.override_loss_scale(8.0)
        engine.scale(engine(own_batch(engine.module, 1))).backward()
        engine.step()

    beside_plain_deepspeed(script)


@pytest.mark.stages(0)
@pytest.mark.ranks(2)
def test_at_stage_0_a_script_reads_clips_and_clears_averaged_gradients():
    def script(engine):
        for seed in range(2):
            engine.backward(engine(own_batch(engine.module, seed)))
        yield engine.module.second.weight.grad.clone()
        yield nn.utils.clip_grad_norm_(engine.parameters(), 0.01)
        engine.step()
        yield [param.grad is None for param in engine.parameters()]
        yield engine.global_rank or safe_get_full_grad(engine.module.second.weight) is None
        engine.backward(engine(own_batch(engine.module, 2)))
        engine.module.zero_grad()
        train_step(engine, 3)

    beside_plain_deepspeed(script)


@pytest.mark.stages(1)
@pytest.mark.ranks(2)
def test_gradients_that_are_not_reduced_yet_are_not_read_as_zeros():
    engine = initialize(build(), make_config({"trainable": ["head.weight[:2]"]}, gradient_accumulation_steps=2))
    engine.backward(engine(own_batch(engine.module)))
    with raises_everywhere(dsx.DeepSpeedExtError, "not been reduced yet"):
        safe_get_full_grad(engine.module.head.weight)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "options",
    [{}, BF16, {"zero": OFFLOAD_OPTIMIZER, "zero_force_ds_cpu_optimizer": False}],
    ids=["fp32", "bf16", "host"],
)
def test_edits_through_data_survive_the_next_step(options):
    twin = Twin(["head", "embed.weight[4:9]"], **options)
    twin.train()
    for name in ("head.weight", "embed.weight"):
        twin.params[name].data[5].add_(0.125)
        twin.reference.edit(name, lambda weight: weight[5].add_(0.125))
    head = twin.params["head.weight"]
    head.data = head.data.T.contiguous().T
    twin.resync()
    twin.train(2)


@pytest.mark.stages(2)
@pytest.mark.ranks(2)
def test_transformers_own_resize_in_mid_run():
    engine = initialize(build(FAMILIES["llama"]), make_config())
    batch = collate(samples("llama", 2), device())
    engine.backward(engine(**batch).loss)
    engine.step()
    torch.manual_seed(engine.global_rank)
    engine.module.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    with our_warnings() as messages:
        engine.backward(engine(**batch).loss)
    before = weights(engine.module)
    engine.step()
    assert not messages
    assert {tensor.steps for tensor in dsx.summary(engine).trainable if tensor.name == "lm_head.weight"} == {(2, 1)}
    assert (weights(engine.module)["lm_head.weight"] != before["lm_head.weight"]).any(dim=1).all()


@pytest.mark.stages(2)
@pytest.mark.ranks(2)
def test_saves_without_frozen_weights_hold_what_trained_earlier_and_no_engine():
    engine = initialize(build(), make_config({"trainable": ["head.bias"]}))
    dsx.set_trainable(engine, ["gain"])
    assert list(engine.module_state_dict(exclude_frozen_parameters=True)) == ["gain", "head.bias"]
    torch.save(dict(engine.module.named_parameters()), file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False), weights(engine.module))
    assert len(file.getvalue()) < 20_000


@pytest.mark.stages(2)
@pytest.mark.ranks(2)
def test_the_keys_of_stage_3_have_no_effect():
    zero = {**OFFLOAD_PARAM, "zero_quantized_weights": True, "zero_hpz_partition_size": 2}
    twin = Twin(["head"], keep="all", zero=zero, block={"optimizer_class": "deepspeed_ext.DynamicStage3Optimizer"})
    twin.train()
    summary = dsx.summary(twin.engine)
    assert (summary.gathered, summary.weight_bytes) == ((), sum(param.nbytes for param in twin.model.parameters()))


@pytest.mark.stages(2, 3)
@pytest.mark.ranks(2)
def test_a_subclass_must_be_that_of_the_stage(stage):
    start = partial(initialize, build(), make_config({"optimizer_class": f"{__name__}.Custom"}))
    if stage == 2:
        assert type(start().optimizer) is Custom
    else:
        with raises_everywhere(dsx.ConfigError, "DynamicStage3Optimizer, the class for stage 3"):
            start()


@pytest.mark.stages(0)
@pytest.mark.ranks(2, fresh=True)  # DeepSpeed keeps the experts' groups for the life of the process
def test_what_cannot_be_honoured_is_refused():
    with deepspeed.zero.Init(config_dict_or_path=make_config(zero={"stage": 3})):
        partitioned = Net()
    with raises_everywhere(dsx.UnsupportedError, "a model that ZeRO-3 has partitioned"):
        initialize(partitioned, make_config())
    engine = initialize(build(), make_config())
    engine.module.head = partitioned.head
    with raises_everywhere(dsx.SwitchError, "head.weight, head.bias outside zero.Init"):
        train_step(engine)
    with raises_everywhere(dsx.UnsupportedError, "MoE layers"):
        initialize(MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2), make_config())


@pytest.mark.stages(0, 1, 2, 3)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("modifier", [0, 1])
def test_an_edit_by_the_modifier_rank_reaches_every_rank(modifier):
    twin = Twin(["head", "embed.weight[4:9]"], **BF16)
    twin.train()
    names = ["head.weight", "embed.weight", "gain"]
    with deepspeed.zero.GatheredParameters(map(twin.params.get, names), modifier_rank=modifier):
        for name in names if twin.engine.global_rank == modifier else ():
            twin.params[name].data.add_(0.125)
    for name in names:
        twin.reference.edit(name, lambda weight: weight.add_(0.125))
    twin.resync()
    twin.train()


@pytest.mark.stages(0, 1, 2)
@pytest.mark.ranks(2)
def test_weights_that_differ_by_rank_are_saved_as_the_first_ranks(tmp_path):
    engine = initialize(build(), make_config({"trainable": ["head"]}))
    train_step(engine)
    expected = {name: weight.cpu() for name, weight in weights(engine.module).items()}
    own = {name: engine.module.get_parameter(name) for name in ("head.weight", "embed.weight")}
    for param in own.values():
        param.data.add_(engine.global_rank)
    with our_warnings() as messages:
        engine.save_checkpoint(tmp_path)
    assert len(messages) == 1 and "embed.weight, head.weight differ" in messages[0]
    assert_close(dsx.checkpoint.read_state_dict(tmp_path), expected, atol=0, rtol=0)
    for name, param in own.items():
        assert_close(param.data.cpu(), expected[name] + engine.global_rank, atol=0, rtol=0)
