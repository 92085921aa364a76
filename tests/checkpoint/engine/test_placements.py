"""Optimizer state goes from the place where it was saved to the place where this engine's optimizer needs it."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers.optimization import Adafactor

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint.storage.audit import find_damage
from deepspeed_ext.checkpoint.storage.reader import Reader
from tests.checkpoint import flat_optimizers
from tests.support import optimizers, runs
from tests.support.engines import adamw, device, initialize, make_config, our_warnings, raises_everywhere, weights
from tests.support.layers import assert_equals_unsharded, layers, train, train_unsharded
from tests.support.whole_tensors import MATRICES, WholeTwin

pytestmark = pytest.mark.every_stage


@pytest.mark.every_stage(0, world_size=2)
@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("kind", flat_optimizers.OPTIMIZERS)
def test_released_flat_state_is_converted_or_starts_fresh_with_a_line(kind):
    make, keys = flat_optimizers.OPTIMIZERS[kind]
    engine = initialize(flat_optimizers.model(), make_config(), make)
    with our_warnings() as warnings:
        engine.load_checkpoint(flat_optimizers.FIXTURE, kind)
    # Adafactor now factors a matrix's variance. Prodigy keeps two of its moments flat.
    fresh = ["weight"] * (kind == "adafactor")
    assert [message.rpartition(". ")[2] for message in warnings] == [
        f"The state of {name} could not be converted, and starts fresh" for name in fresh
    ]
    saved = load_file(flat_optimizers.FIXTURE / f"{kind}.safetensors", str(device()))
    plain = flat_optimizers.model().to(device())
    plain.load_state_dict({name: saved[name] for name in ("weight", "bias")})
    reference = make(plain.parameters())
    reference.param_groups[0] |= {k: v for k, v in engine.optimizer.param_groups[0].items() if k != "params"}
    for name, param in [(name, param) for name, param in plain.named_parameters() if name not in fresh]:
        moments = {key: saved[f"{key}/{name}"].view(-1 if key in ("s", "p0") else param.shape) for key in keys}
        reference.state[param] = {"step": torch.tensor(3.0), **moments}
    inputs = torch.arange(5.0, device=device())
    for _ in range(2):
        engine.backward(engine(inputs).square().mean())
        engine.step()
        reference.zero_grad()
        plain(inputs).square().mean().backward()
        reference.step()
    assert_equals_unsharded(engine, plain)


def adam_declared(placement, params):
    """The same algorithm in each of the three placements."""
    optimizer = adamw(params)
    vars(optimizer).update(
        {"flat": {}, "owner": {"per_tensor_update": True}}.get(placement, {"elementwise_update": False})
    )
    return optimizer


def one_half(placement, folder, resumes):
    engine = runs.start(
        ["layers.0.linear.weight[:, 1:4]", "layers.1", "gain"], resumes, optimizer=partial(adam_declared, placement)
    )
    with our_warnings() as warnings:
        if resumes:
            engine.load_checkpoint(folder)
    assert warnings == []
    runs.step(engine, 3)
    engine.save_checkpoint(folder)
    assert find_damage(Reader.open(folder)) == []
    return runs.host_weights(engine)


@pytest.mark.parametrize(
    ("first", "second"), [("flat", "owner"), ("owner", "every rank"), ("every rank", "flat"), ("every rank", "owner")]
)
def test_a_run_goes_on_exactly_under_another_declaration(launch, first, second, tmp_path):
    ends = []
    for folder, placements in {"moved": (first, second), "flat": ("flat", "flat")}.items():
        for resumes, placement in enumerate(placements):
            size = 2 + resumes
            end, *_ = launch(size, one_half, placement=placement, folder=tmp_path / folder, resumes=resumes)
        ends.append(end)
    assert_close(*ends, atol=1e-7, rtol=1e-6)


@pytest.mark.ranks(2)
def test_rows_with_several_step_counts_cannot_become_one_parameter(tmp_path):
    engine = initialize(layers(), make_config({"trainable": ["0.weight[:2]", "1"]}))
    train(engine)
    dsx.set_trainable(engine, ["0.weight[:3]", "1"])
    train(engine)
    engine.save_checkpoint(tmp_path)
    resumed = initialize(layers(), make_config({"trainable": ["0.weight[:2]", "1"]}), partial(adam_declared, "owner"))
    with our_warnings() as warnings:
        resumed.load_checkpoint(tmp_path)
    assert len(warnings) == 1 and "The state of 0.weight could not be converted" in warnings[0]
    assert [(own.rows, own.steps) for own in dsx.summary(resumed).trainable] == [(((0, 3),), (0,)), *[(None, (2,))] * 2]
    train(resumed)


@pytest.mark.ranks(2)
def test_state_that_does_not_fit_is_refused_and_the_engine_trains_on(tmp_path):
    def elementwise(params):
        vars(optimizer := torch.optim.Adafactor(params))["elementwise_update"] = True
        return optimizer

    train(engine := initialize(layers(), make_config(), torch.optim.Adafactor))
    engine.save_checkpoint(tmp_path)
    for other, problem in [(Adafactor, "optimizer state has"), (elementwise, "does not fit in flat shards")]:
        engine = initialize(layers(), make_config(), other)
        with raises_everywhere(dsx.CheckpointError, problem):
            engine.load_checkpoint(tmp_path)
        train(engine)


@pytest.mark.ranks(2)
def test_common_state_is_saved_once_unless_ranks_cannot_read_each_other_and_kept_state_is_not_written_again(tmp_path):
    sizes = []
    for is_local in (False, True):
        twin = WholeTwin(optimizers.prodigy, dict.fromkeys(MATRICES), checkpoint={"use_node_local_storage": is_local})
        twin.train()
        twin.select({"gain": None}, "keep")
        folder = tmp_path / f"{is_local}{dist.get_rank() * is_local}"
        for tag in "ab":
            twin.train()
            twin.engine.save_checkpoint(folder, tag)
        readers = [Reader.open(folder, tag) for tag in "ab"]
        kept = [key for key in readers[1].index(dist.get_rank()).arrays if key.startswith("other/")]
        files = [[runs.file_of(folder, key, dist.get_rank(), tag).stat().st_ino for key in kept] for tag in "ab"]
        assert kept and files[0] == files[1]
        sizes.append(len(kept))
        twin.engine.load_checkpoint(folder, "b")
        twin.select(dict.fromkeys(MATRICES), "keep")
        twin.train()
    assert sizes == [4 * (2 - dist.get_rank()), 4 * 3]


@pytest.mark.stages(0)
@pytest.mark.ranks(2)
def test_whole_state_of_plain_deepspeed_at_stage_0_resumes_exactly(tmp_path):
    make = partial(Adafactor, lr=0.02, relative_step=False, beta1=0.9)
    train(plain_engine := initialize(layers(), make_config(None), make), 3)
    plain_engine.save_checkpoint(tmp_path)
    engine = initialize(layers(1), make_config(zero={"stage": 3}), make)
    engine.load_checkpoint(tmp_path)
    train(engine, 2)
    plain = layers().to(device())
    train_unsharded(plain, make(plain.parameters()), range(5))
    assert_equals_unsharded(engine, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("elementwise", [True, False])
def test_a_load_does_not_compile_the_optimizers_step(elementwise, tmp_path):
    torch.compiler.reset()  # earlier cases in these ranks may have used up the limit of recompilations
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def update(param, momentum):
        param.sub_(momentum.lerp_(param.grad, 0.1), alpha=0.1)

    class Compiled(torch.optim.Optimizer):
        elementwise_update, per_tensor_update = elementwise, not elementwise

        @torch.no_grad()
        def step(self):
            for param in (param for group in self.param_groups for param in group["params"]):
                update(param, self.state[param].setdefault("momentum", torch.zeros_like(param)))

    engine = initialize(layers(), make_config(), lambda params: Compiled(params, {"lr": 0.1}))
    with torch.compiler.set_stance("force_eager"):
        train(engine)
    engine.save_checkpoint(tmp_path)
    engine.load_checkpoint(tmp_path)
    assert not graphs
    train(engine)
    assert graphs


@pytest.mark.stages(3, 2)
@pytest.mark.ranks(2)
def test_plain_deepspeeds_muon_brings_its_momentum(tmp_path):
    settings = {"zero": {"reduce_scatter": False}, "optimizer": optimizers.MUON_CONFIG}
    with torch.compiler.set_stance("force_eager"):
        engines = []
        for block in (None, {}):
            model = layers()
            engines.append(initialize(model, make_config(block, **settings), None, model_parameters=model.parameters()))
            train(engines[-1])
        engines[0].save_checkpoint(tmp_path)
        params = [layer.weight for layer in model]
        own = [safe_get_full_optimizer_state(param, "momentum_buffer") for param in params]
        train(engines[1])
        with our_warnings() as warnings:
            engines[1].load_checkpoint(tmp_path)
    assert warnings == []
    assert_close([safe_get_full_optimizer_state(param, "momentum_buffer") for param in params], own)


@pytest.mark.ranks(2)
def test_flat_state_on_node_local_storage_starts_fresh_with_the_first_ranks_options(tmp_path):
    config, folder = make_config(checkpoint={"use_node_local_storage": True}), tmp_path / str(dist.get_rank())
    train(engine := initialize(layers(), config))
    engine.optimizer.param_groups[0]["learnt"] = dist.get_rank() + 1
    engine.save_checkpoint(folder)
    resumed = initialize(layers(1), config, partial(adam_declared, "every rank"))
    with our_warnings() as warnings:
        resumed.load_checkpoint(folder)
    assert len(warnings) == 1 and warnings[0].endswith("starts fresh")
    assert resumed.optimizer.param_groups[0]["learnt"] == 1
    assert_close(weights(resumed.module), weights(engine.module), atol=0, rtol=0)
    train(resumed)
