"""A request that cannot be honoured raises the same error on every rank, and training goes on as if it was not made."""

import copy

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import stage3

import deepspeed_ext as dsx
from deepspeed_ext.compat import is_before
from tests.support.engines import adamw, initialize, make_config, raises_everywhere, train_step
from tests.support.models import build
from tests.support.twin import Twin

A, B = "layers.0.linear", "layers.2.linear"


def on_last_rank(there, elsewhere):
    return there if dist.get_rank() == dist.get_world_size() - 1 else elsewhere


@pytest.mark.ranks(1, 3)
def test_explicit_calls_inside_a_window():
    twin = Twin([A], gradient_accumulation_steps=2)
    twin.engine.backward(twin.engine(twin.batch(0)))
    twin.engine.step()
    with raises_everywhere(dsx.SwitchError, f"{B}.weight.*accumulation window"):
        dsx.set_trainable(twin.engine, [B])
    with raises_everywhere(dsx.SwitchError, f"{A}.weight.*accumulation window"):
        dsx.reset_optimizer_state(twin.engine, [A])
    twin.model.gain.requires_grad_(True)
    with raises_everywhere(dsx.SwitchError, "gain.*accumulation window"):
        twin.engine.optimizer.refresh_trainable()
    twin.model.gain.requires_grad_(False)
    assert not twin.engine.optimizer.refresh_trainable()
    twin.engine.backward(twin.engine(twin.batch(1)))
    twin.finish(twin.expected_gradients([0, 1]))


@pytest.mark.ranks(1, 3)
def test_bad_requests():
    twin = Twin([A])
    twin.train()
    for kind, message, arguments in [
        (dsx.SwitchError, f"would be empty, since it freezes {A}.weight", {"selection": []}),
        (dsx.SwitchError, "would be empty", {"selection": ["*", "!*"]}),
        (dsx.SelectionError, "'layer.1'.*matches no parameter.*'layers.1'", {"selection": [B, "layer.1"]}),
        (dsx.SelectionError, "embed.weight.*14 lies outside its 13 rows", {"selection": ["embed.weight[:14]"]}),
        (dsx.ConfigError, "on_freeze.*'park'", {"selection": [B], "on_freeze": "park"}),
        (dsx.SwitchError, f"group_of gave 2 for {B}.weight", {"selection": [B], "group_of": lambda *_: 2}),
        (dsx.DeepSpeedExtError, "ZeroDivisionError", {"selection": [B], "group_of": lambda *_: 1 / 0}),
    ]:
        with raises_everywhere(kind, message):
            dsx.set_trainable(twin.engine, **arguments)
    twin.model.requires_grad_(False)
    with raises_everywhere(dsx.SwitchError, "would be empty"):
        twin.engine.optimizer.refresh_trainable()
    twin.flip([A])
    twin.train()


@pytest.mark.ranks(2, 3)
def test_ranks_that_disagree(world_size):
    twin, last = Twin([A]), f"rank {world_size - 1}"
    twin.train()
    with raises_everywhere(dsx.RankMismatchError, f"head.weight.*{last}: train"):
        dsx.set_trainable(twin.engine, on_last_rank(["head"], [B]))
    with raises_everywhere(dsx.RankMismatchError, r"embed.weight\[0,2"):
        dsx.set_trainable(twin.engine, on_last_rank(["embed.weight[::2]"], ["embed.weight[:11:2]"]))
    with raises_everywhere(dsx.RankMismatchError, f"{last}: freeze and keep"):
        dsx.set_trainable(twin.engine, [B], on_freeze=on_last_rank("keep", "drop"))
    with raises_everywhere(dsx.RankMismatchError, f"{last}: train in group 1"):
        dsx.set_trainable(twin.engine, [B], group_of=lambda *_: on_last_rank(1, 0))
    with raises_everywhere(dsx.SelectionError, f"on {last}: pattern 'nothing'"):
        dsx.set_trainable(twin.engine, on_last_rank(["nothing"], [B]))
    with raises_everywhere(dsx.RankMismatchError, f"different collective calls.*{last}: set_trainable"):
        on_last_rank(lambda: dsx.set_trainable(twin.engine, [B]), lambda: twin.engine(twin.batch()))()

    twin.model.gain.requires_grad_(on_last_rank(True, False))
    with raises_everywhere(dsx.RankMismatchError, f"gain.*{last}"):
        twin.engine(twin.batch())
    twin.model.requires_grad_(on_last_rank(False, True))
    with raises_everywhere(dsx.RankMismatchError, "gain"):
        twin.engine(twin.batch())
    twin.flip([A])
    twin.train()


@pytest.mark.ranks(2)
def test_one_rank_freezes_inside_a_window():
    twin = Twin([A, B], gradient_accumulation_steps=2)
    twin.engine.backward(twin.engine(twin.batch(0)))
    twin.engine.step()
    twin.model.get_submodule(A).requires_grad_(on_last_rank(False, True))
    with raises_everywhere(dsx.RankMismatchError, f"{A}.weight.*rank 1: freeze"):
        twin.engine(twin.batch(1))
    twin.flip([A, B])
    twin.engine.backward(twin.engine(twin.batch(1)))
    twin.finish(twin.expected_gradients([0, 1]))


@pytest.mark.ranks(2)
def test_a_failed_initialize_leaves_the_model_as_it_was():
    model = build()
    optimizer = adamw([{"params": list(model.parameters())}, {"params": []}])
    for kind, message, block in [
        (dsx.RankMismatchError, "initialize about .*head.weight", {"trainable": on_last_rank(["head"], [A])}),
        (dsx.SelectionError, "matches no parameter", {"trainable": ["heads"]}),
        (dsx.SwitchError, "would be empty", {"trainable": []}),
    ]:
        with raises_everywhere(kind, message):
            initialize(model, make_config(block), optimizer)
    assert all(param.requires_grad and param.numel() for param in model.parameters())
    assert len(optimizer.param_groups) == 2
    train_step(initialize(model, make_config({"trainable": [A]}), optimizer))


REFUSED = {
    "NVMe offload: set offload_optimizer": {"zero": {"offload_optimizer": {"device": "nvme", "nvme_path": "x"}}},
    "NVMe offload: set offload_param": {"zero": {"offload_param": {"device": "nvme", "nvme_path": "x"}}},
    "ratio below 1": {"zero": {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}},
    "SuperOffload": {"zero": {"offload_optimizer": {"device": "cpu", "super_offload": True}}},
    "ZenFlow": {"zero": {"offload_optimizer": {"device": "cpu"}, "zenflow": {}}},
    "Reflow": {"zero": {"offload_optimizer": {"device": "cpu"}, "reflow": {}}, "bf16": {"enabled": True}},
    "DeepCompile": {"compile": {"deepcompile": True}},
    "quantized frozen weights": {"zero": {"zero_quantized_nontrainable_weights": True}},
    "quantized all-gathers": {"zero": {"zero_quantized_weights": True}},
    "quantized gradients": {"zero": {"zero_quantized_gradients": True}},
    "torchao": {"quantization": {"torchao": {"fp8": {"enabled": True, "module_name_patterns": ["*"]}}}},
    "AutoEP": {"expert_parallel": {"enabled": True}},
    "hybrid engine": {"hybrid_engine": {"enabled": True}},
    "elastic_checkpoint": {"zero": {"elastic_checkpoint": True}},
    "universal checkpoints": {"checkpoint": {"load_universal": True}},
    "torch_autocast in float16": {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    "MiCS": {"zero": {"mics_shard_size": 2}},
    "1-bit optimizers": {"optimizer": {"type": "OneBitAdam", "params": {}}},
    "Apex AMP": {"amp": {"enabled": True}},
    "compression": {"compression_training": {"layer_reduction": {"enabled": False}}},
    "progressive_layer_drop": {"progressive_layer_drop": {"enabled": True}},
    "sparse_gradients": {"sparse_gradients": True},
    "AutoTP": {"tensor_parallel": {"autotp_size": 2}},  # last, since DeepSpeed remembers having seen it
}
_SINCE = {"AutoEP": "0.19.2", "Reflow": "0.20.2", "torchao": "0.20.4"}
_UNTIL = dict.fromkeys(
    ["Apex AMP", "progressive_layer_drop", "sparse_gradients"],
    "0.19.8",
) | {"1-bit optimizers": "0.19.7", "MiCS": "0.19.7", "compression": "0.19.7"}
REFUSED = {
    name: options
    for name, options in REFUSED.items()
    if not is_before(_SINCE.get(name, "0")) and is_before(_UNTIL.get(name, "1"))
}


@pytest.mark.ranks(2, fresh=True)
def test_refused_features():
    for message, options in REFUSED.items():
        with raises_everywhere(dsx.UnsupportedError, message):
            initialize(build(), make_config(**options))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("options", "fixed_in"),
    [
        ({"zero": {"stage3_use_all_reduce_for_fetch_params": True}}, "0.19.4"),
        ({"zero": {"reduce_scatter": False}, "gradient_predivide_factor": 2.0}, "0.20.2"),
    ],
    ids=["fetch", "predivide"],
)
def test_what_older_releases_get_wrong_is_refused_there_and_exact_in_the_others(options, fixed_in):
    if is_before(fixed_in):
        with raises_everywhere(dsx.UnsupportedError, f"on DeepSpeed {deepspeed.__version__}: .*upgrade to"):
            Twin([A], **options)
    else:
        Twin([A], **options).train(2)


@pytest.mark.ranks(2)
def test_refused_optimizers():
    block_optimizer = type("BlockOptimizer", (torch.optim.AdamW,), {"__module__": "badam.block_optim"})
    with raises_everywhere(dsx.UnsupportedError, "badam.BlockOptimizer.*schedule"):
        initialize(build(), make_config(), block_optimizer)
    with raises_everywhere(dsx.UnsupportedError, r"shape \(3,\) that is not a parameter"):
        initialize(build(), make_config(), adamw([torch.nn.Parameter(torch.ones(3))]))


@pytest.mark.ranks(1)
def test_an_unsupported_deepspeed_is_refused_only_with_the_block():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deepspeed, "__version__", "0.21.0")
        with pytest.raises(dsx.UnsupportedError, match=r"DeepSpeed 0\.21\.0.*pip install"):
            initialize(build(), make_config())
        initialize(build(), make_config(block=None))


@pytest.mark.ranks(2)
def test_an_engine_without_the_block_is_plain_deepspeed():
    ours = initialize(build(), make_config())
    plain = initialize(build(), make_config(block=None), adamw)
    assert type(plain.optimizer) is stage3.DeepSpeedZeroOptimizer_Stage3 is type(ours.optimizer).__bases__[-1]
    assert not hasattr(plain._config.zero_config, "deepspeed_ext")
    for target in (plain, plain.optimizer, plain.module):
        with pytest.raises(dsx.ConfigError, match=r"no zero_optimization\.deepspeed_ext block"):
            dsx.set_trainable(target, [A])

    model = build()
    dsx.set_trainable(model, ["embed.weight[3:]"])
    for stage, candidate in [(3, model), (0, copy.deepcopy(model)), (2, torch.nn.Sequential(model))]:
        with raises_everywhere(dsx.ConfigError, "only parts of .*embed.weight"):
            initialize(candidate, make_config(block=None, zero={"stage": stage}))
    with raises_everywhere(dsx.ConfigError, "before initialize.*trainable also says"):
        initialize(model, make_config({"trainable": [A]}))


@pytest.mark.ranks(2)
def test_an_engine_that_cannot_read_our_checkpoint_says_so(tmp_path):
    initialize(build(), make_config()).save_checkpoint(tmp_path)
    with raises_everywhere(dsx.CheckpointError, "needs an engine with an optimizer and a .* block"):
        initialize(build(), make_config(block=None)).load_checkpoint(tmp_path)
