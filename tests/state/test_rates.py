"""``lr_scale`` and ``thaw_warmup_steps``. The parity and stress tests have them in every mode."""

import inspect
from functools import partial
from types import MethodType

import pytest
import schedulefree
import torch
import torch.distributed as dist
from deepspeed.ops.adam import FusedAdam
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.testing import assert_close
from transformers.optimization import Adafactor

import deepspeed_ext as dsx
from deepspeed_ext.config.block import parse_block
from deepspeed_ext.selection import Catalog, Factors, Part, TensorInfo
from tests.support import runs
from tests.support.engines import adamw, device, initialize, make_config, raises_everywhere, train_step, weights
from tests.support.models import Net, build
from tests.support.runs import assert_identical, local_state
from tests.support.twin import TIGHT, Twin

RATES = {"lr_scale": {"layers": 0.5, "embed.weight[4:7]": 3.0, "layers.1.norm": 0.0}, "thaw_warmup_steps": 4}


class OwnStep(torch.optim.AdamW):
    def step(self):
        super().step()


class Declared(OwnStep):
    stateless_groups = True


class DeclaredTwice(Declared):
    elementwise_update = True


@pytest.mark.every_stage
@pytest.mark.ranks(2)
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, DeclaredTwice])
def test_it_equals_pytorch_with_a_group_and_a_schedule_for_each_part(optimizer):
    stages = [{"step": 0, "trainable": ["head"]}, {"step": 2, "trainable": ["head", "layers.1", "layers.2"]}]
    block = {"schedule": {"type": "stages", "stages": stages}, "lr_scale": {"*": 0.1, "head": 1, "layers.2": 0.5}}
    scheduler = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.9**step)
    config = make_config({**block, "thaw_warmup_steps": 3})
    engine = initialize(build(), config, partial(adamw, cls=optimizer), lr_scheduler=scheduler)

    model = build().to(device())
    parts = {model.head: 1e-2, model.layers[1]: 1e-3, model.layers[2]: 5e-3}
    plain = adamw([{"params": part.parameters(), "lr": rate} for part, rate in parts.items()])
    warm = [lambda step: 0.9**step] + [lambda step: 0.9**step * min(1, max(step - 1, 0) / 3)] * 2
    rates = torch.optim.lr_scheduler.LambdaLR(plain, warm)
    for step in range(6):
        train_step(engine, step)
        model.layers.requires_grad_(step >= 2)
        plain.zero_grad()
        for rank in range(dist.get_world_size()):
            (model(model.batch(step, 0, rank)) / dist.get_world_size()).backward()
        plain.step()
        rates.step()
        assert_close(weights(engine.module), dict(model.named_parameters()), **TIGHT)
        assert engine.get_lr() == pytest.approx([1e-2 * 0.9 ** (step + 1)])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("on_freeze", "shares"),
    [("drop", [1, 2, 1, 2, 3, 1, 1]), ("keep", [1, 2, 3, 4, 4, 4, 1]), ("offload", [1, 2, 3, 4, 4, 4, 1])],
)
def test_only_fresh_state_warms_up(on_freeze, shares):
    block = {"trainable": ["head.bias"], "thaw_warmup_steps": 4, "on_freeze": on_freeze}
    engine, taken = initialize(build(), make_config(block), partial(torch.optim.SGD, lr=1.0)), []

    def share_of_step(name):
        before = weights(engine.module)[name]
        train_step(engine, len(taken))
        return float((weights(engine.module)[name] - before).norm()) / dsx.gradient_norms(engine)[name]

    assert share_of_step("head.bias") == pytest.approx(1, rel=1e-3)
    for steps in (2, 3, 1):
        dsx.set_trainable(engine, ["head.bias"])
        train_step(engine)
        dsx.set_trainable(engine, ["head"])
        taken += [share_of_step("head.weight") for _ in range(steps)]
    dsx.reset_optimizer_state(engine, ["head.weight"])
    assert [*taken, share_of_step("head.weight")] == pytest.approx([share / 4 for share in shares], rel=1e-3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("on_freeze", ["keep", "offload"])
def test_state_that_was_frozen_before_its_first_step_warms_up(on_freeze):
    twin = Twin(["*"], block={"thaw_warmup_steps": 3, "on_freeze": on_freeze})
    twin.select(["head"])
    twin.train()
    twin.select(["head", "layers.1", "embed[2:5]"])
    twin.train(3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("cls", [torch.optim.AdamW, DeclaredTwice, FusedAdam], ids=lambda cls: cls.__name__)
@pytest.mark.parametrize("hook", ["pre", "global pre", "post", "global post"])
def test_step_hooks_see_and_set_the_groups_that_the_user_built(cls, hook):
    torch.optim.AdamW([torch.zeros(1)])  # from now on torch runs the hooks in AdamW's step, and again in a subclass's
    twin = Twin(["layers"], optimizer=partial(adamw, cls=cls), reference_optimizer=adamw, block=RATES)
    optimizer, reference = twin.engine.basic_optimizer, twin.reference.optimizer

    def set_for_step(stepping, step):
        for group, rate in zip(stepping.param_groups, [3e-3, 7e-3], strict=True):
            group.update(lr=rate / (1 + step), betas=(0.9 - 0.1 * step, 0.99))

    def on_step(stepping, *_):
        if stepping is optimizer:
            set_for_step(optimizer, twin.steps + ("post" in hook))

    register = {
        "pre": optimizer.register_step_pre_hook,
        "global pre": register_optimizer_step_pre_hook,
        "post": optimizer.register_step_post_hook,
        "global post": register_optimizer_step_post_hook,
    }[hook]
    set_for_step(optimizer, 0)
    with register(on_step):
        for step in range(3):
            set_for_step(reference, step)
            twin.train()
            twin.select(["layers", "embed", "head"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hooked", [False, True])
def test_a_step_of_the_instance_that_passes_by_the_hooks_gets_the_rates(hooked):
    twin = Twin(["layers", "embed"], block=RATES)
    optimizer = twin.engine.basic_optimizer
    optimizer.step = MethodType(torch.no_grad()(inspect.unwrap(torch.optim.AdamW.step)), optimizer)
    if hooked:
        optimizer.register_step_pre_hook(lambda *_: None)
    twin.train(2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hooked", [False, True])
def test_a_step_that_sets_its_own_rate_raises(hooked):
    def step():
        for group in optimizer.param_groups:
            group["lr"] = 1e-2
        torch.optim.AdamW.step(optimizer)

    engine = initialize(build(), make_config({"lr_scale": {"gain": 0.5}}))
    optimizer = engine.basic_optimizer
    optimizer.step = step
    if hooked:
        optimizer.register_step_pre_hook(lambda *_: None)
    with raises_everywhere(dsx.UnsupportedError, "sets its own learning rate"):
        train_step(engine)


@pytest.mark.ranks(2)
def test_a_load_without_optimizer_state_warms_up(tmp_path):
    first, second = (Twin(["head"], block={"thaw_warmup_steps": 3}) for _ in range(2))
    first.train(2)
    first.engine.save_checkpoint(tmp_path)
    second.engine.load_checkpoint(tmp_path, load_optimizer_states=False)
    second.reference = first.reference
    second.reference.reset(["head"])
    second.resync()
    second.train(4)


@pytest.mark.ranks(2)
def test_rows_at_one_step_count_are_not_merged_across_rates():
    twin = Twin(["embed[:3]"], block={**RATES, "on_freeze": "keep"})
    twin.train()
    twin.select(["embed[3:9]"])
    twin.train()
    twin.select(["embed[:9]"])
    twin.train(3)


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
def test_a_resume_in_the_middle_of_a_warm_up(tmp_path):
    engine = runs.start(block=RATES)
    runs.advance(engine, 3)
    engine.save_checkpoint(tmp_path)
    runs.advance(engine, runs.STEPS)
    resumed = runs.start(seed=1, block=RATES)
    resumed.load_checkpoint(tmp_path)
    runs.advance(resumed, runs.STEPS)
    assert_identical(local_state(resumed), local_state(engine))


@pytest.mark.ranks(2)
def test_a_resume_takes_the_factors_of_its_own_config(tmp_path):
    first = Twin(["embed", "layers"], block={"lr_scale": {"layers.0": 2.0, "embed[5:]": 0.1}})
    first.train(2)
    first.engine.save_checkpoint(tmp_path)
    second = Twin(["gain"], block={"lr_scale": RATES["lr_scale"]})
    second.engine.load_checkpoint(tmp_path)
    second.reference, first.reference.lr_scale = first.reference, RATES["lr_scale"]
    second.resync()
    second.train(2)


def test_factors_follow_a_change_of_size():
    table = TensorInfo(torch.empty(0), ("table",), (8, 2))
    factors = Factors({"table[6:]": 2.0, "table[1,7]": 3.0}, Catalog([table]))
    for rows, expected in [(10, [1, 3, 1, 1, 1, 1, 2, 3, 2, 2]), (7, [1, 3, 1, 1, 1, 1, 2]), (3, [1, 3, 1])]:
        table.shape = (rows, 2)
        factors.follow(Catalog([table]))
        assert [factors.of(table, Part.of_intervals(table.shape, [(row, row + 1)])) for row in range(rows)] == expected


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"lr_scale": {"head": -0.1}}, "lr_scale.head: .*greater than or equal to 0"),
        ({"lr_scale": {"head": float("nan")}}, "lr_scale.head"),
        ({"lr_scale": {"head": True}}, "lr_scale.head: it is a number"),
        ({"lr_scale": {"head": None}}, "lr_scale.head"),
        ({"lr_scale": ["head"]}, "it maps patterns to factors"),
        ({"lr_scale": {0: 0.5}}, "a pattern is a string"),
        ({"lr_scale": {"!head": 0.5}}, "give those rows the factor 1"),
        ({"lr_scale": {"head[1": 0.5}}, "brackets"),
        ({"thaw_warmup_steps": -1}, "thaw_warmup_steps"),
        ({"thaw_warmup_steps": 0.1}, "thaw_warmup_steps"),
    ],
)
def test_wrong_values(block, message):
    with pytest.raises(dsx.ConfigError, match=message):
        parse_block(block)


@pytest.mark.every_stage
@pytest.mark.ranks(2)
def test_what_cannot_be_exact_is_refused_at_the_start():
    rateless = type("Rateless", (Adafactor,), {"elementwise_update": True})
    for block, optimizer, error, message in [
        ({"lr_scale": {"layer.0": 0.5}}, adamw, dsx.ConfigError, "lr_scale: pattern 'layer.0'.*did you mean"),
        ({"lr_scale": {"embed[13]": 0.5}}, adamw, dsx.ConfigError, "row 13 lies outside"),
        ({"lr_scale": {"head": dist.get_rank()}}, adamw, dsx.RankMismatchError, "the settings"),
        ({"thaw_warmup_steps": 2 + dist.get_rank()}, adamw, dsx.RankMismatchError, "the settings"),
        (
            {"lr_scale": {"head": 0.5}},
            schedulefree.AdamWScheduleFree,
            dsx.UnsupportedError,
            "AdamWScheduleFree is not known to",
        ),
        ({"thaw_warmup_steps": 5}, rateless, dsx.UnsupportedError, "Rateless has none"),
        ({"thaw_warmup_steps": 5}, torch.optim.Rprop, dsx.UnsupportedError, "its first rate for good"),
    ]:
        with raises_everywhere(error, message):
            initialize(build(), make_config(block), optimizer)
    with raises_everywhere(dsx.UnsupportedError, "lr_scale for rows or columns of embed.weight"):
        initialize(build(Net), make_config({"lr_scale": {"embed[:2]": 2}}, {"stage": 3}), Declared)
