"""Optimizers that need whole tensors equal unsharded PyTorch, and their state is where they need it."""

import logging
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state, safe_get_local_optimizer_state, safe_set_full_optimizer_state
from peft.optimizers import create_lorafa_optimizer
from torch import nn
from torch.testing import assert_close

import deepspeed_ext as dsx
from benchmarks.traffic import Traffic
from deepspeed_ext.distributed.collectives import gather_objects
from tests.support import optimizers, ranks
from tests.support.engines import (
    BF16,
    FP16,
    OFFLOAD_OPTIMIZER,
    device,
    initialize,
    make_config,
    our_warnings,
    raises_everywhere,
    train_step,
    weights,
)
from tests.support.failures import attempt_step
from tests.support.layers import assert_equals_unsharded, layers, train, train_unsharded
from tests.support.models import Net, build
from tests.support.optimizers import MUON_CONFIG, ON_EVERY_RANK, ON_ONE_RANK, adafactor, couples, muon
from tests.support.runs import assert_identical
from tests.support.whole_tensors import MATRICES, WholeTwin, two_groups

pytestmark = pytest.mark.every_stage

FIRST, SECOND, THIRD = MATRICES
OTHERS = {"embed.weight": [9, 10, 11, 12], "layers.1.norm.weight": None, "gain": None}
# The switches of a run. Tensors leave in each way and come back, and rows and columns change.
SWITCHES = [
    ({FIRST: [1, 4, 5], SECOND: None, **OTHERS}, None),
    ({FIRST: [1, 4, 5], THIRD: [0, 2, 3], "embed.weight": [2, 9], "head.bias": None}, "keep"),
    ({SECOND: None, THIRD: [2, 3, 6], "gain": None}, "offload"),
    ({FIRST: [1, 4, 5], SECOND: None, **OTHERS}, "drop"),
    ({FIRST: None, THIRD: [2, 3, 6], "head.weight": None}, "drop"),
]


def selection(make, number):
    """torch's Muon takes only matrices."""
    return {name: own for name, own in SWITCHES[number][0].items() if make is not muon or name in MATRICES}


def start(make, **settings):
    if make is optimizers.deepspeeds_muon:
        settings["optimizer"] = MUON_CONFIG
    return WholeTwin(make, selection(make, 0), **settings)


def follow(twin, make, numbers):
    for number in numbers:
        if number:
            twin.select(selection(make, number), SWITCHES[number][1])
        twin.train(2)


def first_half(make, folder, stage):
    twin = start(make, zero={"stage": stage}, gradient_clipping=0.3)
    follow(twin, make, range(3))
    twin.save(folder)


def second_half(make, folder, stage):
    twin = start(make, zero={"stage": stage}, gradient_clipping=0.3)
    twin.load(folder)
    twin.train()
    follow(twin, make, range(3, 5))


# Each stage and each world size saves once and resumes once.
MOVES = [((3, 2), (1, 3)), ((2, 3), (0, 2)), ((1, 1), (2, 2)), ((0, 2), (3, 1))]


@pytest.mark.stages(3)
@pytest.mark.weekly(move=MOVES[2])
@pytest.mark.weekly(move=MOVES[3])
@pytest.mark.parametrize("move", MOVES, ids=lambda move: "stage {} on {} to stage {} on {}".format(*move[0], *move[1]))
@pytest.mark.parametrize("make", ON_ONE_RANK + ON_EVERY_RANK, ids=lambda make: make.__name__)
def test_it_equals_pytorch_across_switches_and_a_resume_on_other_ranks(launch, make, move, tmp_path):
    for half, (stage, size) in zip((first_half, second_half), move, strict=True):
        launch(size, half, make=make, folder=tmp_path, stage=stage)


MODES = {
    "bf16": BF16,
    "fp16": FP16,
    "offload": {**BF16, "zero": OFFLOAD_OPTIMIZER},
    "kept": {"block": {"keep_gathered": "all"}},
}


@pytest.mark.every_stage(2, mode="offload")
@pytest.mark.weekly(make=optimizers.galore)  # CI runs these on the oldest DeepSpeed
@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "make", [optimizers.deepspeeds_muon, optimizers.galore, couples], ids=lambda make: make.__name__
)
def test_it_equals_pytorch_in_other_modes(make, mode, tmp_path):
    twin = start(make, **MODES[mode])
    follow(twin, make, range(3))
    if mode == "fp16":
        twin.backward(float("inf") if dist.get_rank() else 1.0)
        twin.engine.step()
        assert twin.engine.skipped_steps == 1
        twin.check()
    twin.save(tmp_path)
    twin = start(make, **MODES[mode])
    twin.load(tmp_path)
    follow(twin, make, range(3, 5))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("make", [optimizers.muon_with_adam, adafactor], ids=lambda make: make.__name__)
def test_lr_scale_is_exact_for_whole_tensors_and_refused_for_their_rows(make):
    twin = start(make, block={"lr_scale": {SECOND: 0.25, "gain": 2.0}})
    follow(twin, make, range(3))
    with raises_everywhere(dsx.UnsupportedError, f"lr_scale for rows or columns of {THIRD} needs"):
        start(make, block={"lr_scale": {f"{THIRD}[:2]": 0.25}})


@pytest.mark.ranks(2)
def test_a_reset_takes_a_whole_parameter_and_a_change_of_rows_says_that_it_starts_fresh():
    twin = start(couples)
    twin.train(2)
    with raises_everywhere(dsx.UnsupportedError, f"resetting only some columns of {FIRST}"):
        dsx.reset_optimizer_state(twin.engine, f"{FIRST}[:, :2]")
    dsx.reset_optimizer_state(twin.engine, "layers.0")
    twin.reference.reset(twin.reference.units({FIRST: [1, 4, 5]}))
    twin.train(2)
    with our_warnings() as warnings:
        twin.select({FIRST: [1, 4]})
    assert [message.partition(". ")[0] for message in warnings] == [f"{FIRST} start with fresh optimizer state"]


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("make", [optimizers.lamb, optimizers.prodigy], ids=lambda make: make.__name__)
def test_the_safe_functions_reach_whole_state(make):
    twin = start(make)
    twin.train()
    for name in (FIRST, SECOND, "embed.weight"):
        moment = safe_get_full_optimizer_state(twin.params[name], "exp_avg")
        assert_close(moment, twin.reference.full(name, "exp_avg"))
        safe_set_full_optimizer_state(twin.params[name], moment * 2, "exp_avg")
        (unit,) = [unit for unit in twin.reference.active if unit[0] == name]
        twin.reference.optimizer.state[twin.reference.masters[unit]]["exp_avg"] *= 2
    twin.train()
    with raises_everywhere(dsx.DeepSpeedExtError, "keeps no 'other'"):
        safe_get_full_optimizer_state(twin.params[SECOND], "other")
    if make is optimizers.lamb and ranks.stage == 3:
        with raises_everywhere(dsx.DeepSpeedExtError, "whole and not in shards"):
            safe_get_local_optimizer_state(twin.params[SECOND], "exp_avg")


def many_matrices(count):
    return build(lambda: nn.Sequential(*(nn.Linear(4 + n % 3, 4 + (n + 1) % 3, bias=False) for n in range(count))))


def owned(engine):
    """The shapes that the optimizer has state for, on each rank."""
    states = engine.basic_optimizer.state.items()
    return gather_objects(None, {id(key): (key.shape, own["momentum_buffer"].shape) for key, own in states if own})


@pytest.mark.every_stage(2)
@pytest.mark.ranks(3)
def test_each_matrix_has_one_owner_who_keeps_it_and_the_collectives_are_few():
    counts = []
    for count in (12, 36):
        engine = initialize(many_matrices(count), make_config(), torch.optim.Muon)
        train(engine)
        before = owned(engine)
        assert sum(map(len, before)) == count
        assert all(key == moment and len(key) == 2 for own in before for key, moment in own.values())
        sizes = gather_objects(None, dsx.summary(engine).moment_bytes)
        assert max(sizes) <= 1.1 * sum(sizes) / 3
        for selected in (["*", "!0", "!1", "!5"], ["*"]):
            dsx.set_trainable(engine, selected)
            train(engine)
        assert sum(len(old.keys() & new.keys()) for old, new in zip(before, owned(engine), strict=True)) >= count - 3
        engine.backward(engine(torch.ones(4, device=device())).sum())
        with Traffic() as traffic:
            engine.step()
        counts.append(sum("alltoall" in collective.name for collective in traffic.collectives))
    assert counts == [2, 2]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("make", [adafactor, couples], ids=lambda make: make.__name__)
def test_tensors_that_exceed_a_round_take_several(make):
    twin = start(make)
    with (
        mock.patch("deepspeed_ext.distributed.exchange.ROUND_SIZE", 30),
        mock.patch("deepspeed_ext.state.update_rule.ROUND_SIZE", 60),
        Traffic() as traffic,
    ):
        twin.train()
    assert sum("alltoall" in collective.name for collective in traffic.collectives) > 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("make", "advice"), [(adafactor, "whole on one rank; select"), (couples, "`per_tensor_update = True`")]
)
def test_a_rank_that_runs_out_of_memory_anywhere_in_a_step_stops_all_with_advice(make, advice, tmp_path):
    twin = start(make)
    twin.train()
    twin.save(tmp_path)
    for nth in range(1, 200):
        twin.backward()
        if not (error := attempt_step(twin.engine, nth, rank=nth)):
            break
        assert advice in str(error)
        twin.load(tmp_path)
    assert 10 < nth < 199


@pytest.mark.ranks(2)
def test_one_line_tells_of_an_unknown_optimizer_and_a_declaration_ends_it():
    def declared(model):
        optimizer = type("Own", (torch.optim.Adafactor,), {"step": lambda self: torch.optim.Adafactor.step(self)})
        optimizer.per_tensor_update = True
        return optimizer(two_groups(model), lr=0.02, weight_decay=0.1)

    with mock.patch.object(logging.getLogger("deepspeed_ext"), "handle") as handle:
        start(couples)
        twin = start(adafactor, engine_optimizer=declared)
    lines = [call.args[0].getMessage() for call in handle.call_args_list if call.args[0].levelno == logging.WARNING]
    assert len(lines) == (dist.get_rank() == 0)
    assert all("2 times the optimizer state" in line and "per_tensor_update" in line for line in lines)
    twin.train(2)
    assert sum(gather_objects(None, sum(map(bool, twin.engine.basic_optimizer.state.values())))) == 5


@pytest.mark.ranks(2)
def test_the_configs_muon_has_a_group_for_whatever_thaws_later():
    model = build(Net).requires_grad_(False)
    given = [model.get_parameter(SECOND).requires_grad_()]
    engine = initialize(model, make_config(optimizer=MUON_CONFIG), None, model_parameters=given)
    dsx.set_trainable(engine, [FIRST, SECOND, "embed", "gain"])
    with torch.compiler.set_stance("force_eager"):
        train_step(engine)
    is_muon = {own.name: engine.optimizer.param_groups[own.group]["use_muon"] for own in dsx.summary(engine).trainable}
    assert is_muon == {FIRST: True, SECOND: True, "embed.weight": False, "gain": False}


@pytest.mark.ranks(2)
def test_a_tensor_that_moves_from_muon_to_adam_starts_fresh_there():
    twin = start(optimizers.muon_with_adam)
    twin.train()
    options = {key: value for key, value in twin.engine.optimizer.param_groups[1].items() if key != "params"}
    twin.engine.optimizer.add_param_group({"params": [twin.params[SECOND]], **options})
    twin.engine.optimizer.refresh_trainable()
    reference = twin.reference
    reference.select({FIRST: [1, 4, 5], **OTHERS}, "drop")
    reference.listed[1].append(reference.listed[0].pop(reference.listed[0].index(SECOND)))
    reference.select(SWITCHES[0][0], "drop")
    twin.train(2)


@pytest.mark.ranks(2)
def test_torchs_muon_is_refused_a_vector_before_any_step():
    twin = start(muon)
    with raises_everywhere(dsx.UnsupportedError, "only matrices, and not gain"):
        dsx.set_trainable(twin.engine, [SECOND, "gain"])
    twin.train()


def with_lora(seed=0):
    model = layers(seed)
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=["0", "1", "3"], init_lora_weights=False, modules_to_save=["2"])
    model = peft.get_peft_model(model, config).to(device())
    optimizer = create_lorafa_optimizer(model, lr=0.01, weight_decay=0.1)
    optimizer.param_groups[0]["eps"] = 1e-3
    return model, optimizer


def lora_fa(folder, stage, resumes):
    # PEFT would round the gradient to bf16, which magnifies a difference in its last bit.
    with mock.patch("peft.optimizers.lorafa.is_bf16_available", lambda: False):
        (model, optimizer), (plain, reference) = with_lora(seed=resumes), with_lora()
        engine = initialize(model, make_config(zero={"stage": stage}), optimizer)
        second = "base_model.model.1.lora_B.default.weight"
        if resumes:
            engine.load_checkpoint(folder)
            for own, saved in zip((plain, reference), torch.load(folder / "plain", map_location=device()), strict=True):
                own.load_state_dict(saved)
        for step in range(engine.global_steps, engine.global_steps + 3):
            for own in (model, plain):
                own.get_parameter(second).requires_grad_(step % 2 == 0)
            with Traffic() as traffic:
                train(engine)
            train_unsharded(plain, reference, [step])
            assert_equals_unsharded(engine, plain)
        if not resumes:
            engine.save_checkpoint(folder)
            if dist.get_rank() == 0:
                torch.save((plain.state_dict(), reference.state_dict()), folder / "plain")
        for request in (dsx.reset_optimizer_state, dsx.set_trainable):
            with raises_everywhere(dsx.UnsupportedError, "keeps state under other keys"):
                request(engine, f"{second}[:2]")
        assert dsx.summary(engine).moment_bytes == 2 * 4 * (3 * 8 + 20)
        # The masters and gradients of what trains travel, and the three matrices A. The base model does not.
        sent = sum(collective.bytes for collective in traffic.collectives if "alltoall" in collective.name)
        assert sent <= 4 * (2 * (3 * 8 + 20) + 3 * 8)


@pytest.mark.stages(3)
@pytest.mark.parametrize("move", MOVES, ids=lambda move: "stage {} on {} to stage {} on {}".format(*move[0], *move[1]))
def test_lora_fa_finds_its_frozen_matrices_by_position(launch, move, tmp_path):
    for resumes, (stage, size) in enumerate(move):
        launch(size, lora_fa, folder=tmp_path, stage=stage, resumes=resumes)


@pytest.mark.ranks(2)
def test_a_tensor_cannot_join_a_group_whose_lists_lack_it():
    model = build(Net)
    optimizer = couples(model)
    optimizer.param_groups[0] |= {"params": optimizer.param_groups[0]["params"][:2], "names": [THIRD, SECOND]}
    engine = initialize(model, make_config(), optimizer)
    with raises_everywhere(dsx.SwitchError, f"{FIRST} cannot join param group 0"):
        dsx.set_trainable(engine, MATRICES)


@pytest.mark.ranks(2)
def test_the_names_that_torch_keeps_follow_the_parameters():
    seen, model = [], layers()

    class Named(torch.optim.SGD):
        def step(self):
            (group,) = self.param_groups
            seen.append({name: param.shape for name, param in zip(group["param_names"], group["params"], strict=True)})

    optimizer = Named([(name.upper(), param) for name, param in model.named_parameters()])
    train(initialize(model, make_config({"trainable": ["1.bias", "2.weight[:3]"]}), optimizer))
    assert seen == [{"1.BIAS": (4,), "2.WEIGHT": (3, 4)}] and len(optimizer.param_groups[0]["param_names"]) == 8


@pytest.mark.ranks(2)
def test_eight_bit_adam_stays_in_flat_shards_and_takes_columns():
    from bitsandbytes.optim import AdamW8bit

    config = make_config({"trainable": ["1.weight[:, :2]", "2"]})
    engines = [initialize(layers(), config, partial(cls, eps=1e-3)) for cls in (AdamW8bit, torch.optim.AdamW)]
    for engine in engines:
        train(engine, 3)
    # Below 4,096 elements it keeps 32 bits.
    assert_close(*(weights(engine.module) for engine in engines))
    assert [key.shape for key in engines[0].basic_optimizer.state] == [(4,), (8,), (2,)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in for managed memory is the host's")
@pytest.mark.ranks(1)
def test_a_paged_optimizer_uses_its_pages_again():
    """bitsandbytes pages only on a GPU, so here the host's memory stands in for its managed memory."""
    from bitsandbytes import functional, optim

    def get_paged(*shape, dtype, device):
        allocated.append(pages := torch.full(shape, 7, dtype=dtype))
        pages.is_paged = True
        return pages

    allocated, results = [], []
    with (
        mock.patch.multiple(functional, get_paged=get_paged, fill=torch.Tensor.fill_, prefetch_tensor=id),
        mock.patch.object(optim.optimizer, "_PAGED_DEVICE_TYPES", ("cpu",)),
        mock.patch.object(optim.optimizer, "sync_gpu", id),
    ):
        for kind in (optim.AdamW32bit, optim.PagedAdamW32bit):
            torch.manual_seed(0)
            model = torch.nn.Sequential(*(torch.nn.Linear(320, 320, bias=False) for _ in range(3)))
            engine = initialize(model, make_config({"trainable": ["0"]}), kind)
            for step in range(6):
                dsx.set_trainable(engine, [f"{step % 3}.weight[:{320 - step}]"])
                engine.backward(engine(torch.ones(320)).square().mean())
                engine.step()
            results.append(weights(model))
    assert len(allocated) == 2  # one for each moment
    assert_identical(*results)


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("make", [adafactor, couples], ids=lambda make: make.__name__)
def test_a_state_dict_and_offloaded_states_come_back(make):
    engines = [start(make).engine for _ in range(2)]
    train_step(engines[0])
    dsx.load_full_state_dict(engines[1], dsx.full_state_dict(engines[0]))
    engines[1].optimizer.load_state_dict(engines[0].optimizer.state_dict())
    engines[1].offload_states()
    for engine in engines:
        train_step(engine, seed=1)
    assert_identical(*(weights(engine.module) for engine in engines))
