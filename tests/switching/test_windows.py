"""Code that only flips ``requires_grad``, and the rules for accumulation windows."""

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad
from torch import nn
from torch.testing import assert_close

import deepspeed_ext as dsx
from tests.support.engines import (
    BF16,
    adamw,
    device,
    initialize,
    make_config,
    our_warnings,
    raises_everywhere,
    train_step,
    trainable_names,
    weights,
)
from tests.support.models import WIDTH, Net, TwoLayers, build, own_batch
from tests.support.twin import TIGHT, Twin
from tests.support.versions import NEEDS_COALESCING, needs_deepspeed

pytestmark = pytest.mark.every_stage

A, B = "layers.0.linear", "layers.2.linear"


def part(twin, path):
    return twin.model.get_submodule(path)


@pytest.mark.every_stage(0, world_size=3)
@pytest.mark.ranks(1, 3)
def test_flags_alone_switch():
    twin = Twin([A], gradient_accumulation_steps=2, **BF16)
    for patterns in ([B], [A, B], ["embed", B]):
        twin.flip(patterns)
        twin.train(2)


@pytest.mark.ranks(2)
def test_row_restriction_outlives_a_freeze_by_flag():
    twin = Twin(["embed.weight[9:]", A])
    twin.train()
    twin.flip([A])
    twin.train()
    twin.flip(["embed.weight[9:]", A])
    twin.train()
    twin.select(["embed"])
    twin.train()


@pytest.mark.ranks(2)
def test_flags_flipped_around_a_no_grad_pass_change_nothing():
    twin = Twin([A])
    for _ in range(2):
        twin.train()
        twin.model.requires_grad_(True)
        part(twin, A).requires_grad_(False)
        with torch.no_grad():
            twin.engine(twin.batch())
        twin.flip([A])
    twin.train()


@pytest.mark.every_stage(1, 2)
@pytest.mark.ranks(2)
def test_freeze_inside_a_window_waits_for_the_next():
    twin = Twin([A, B], gradient_accumulation_steps=2)
    twin.engine.backward(twin.engine(twin.batch(0)))
    twin.engine.step()
    part(twin, A).requires_grad_(False)
    twin.engine.backward(twin.engine(twin.batch(1)))
    expected = twin.expected_gradients([0, 1])
    expected |= {name: value / 2 for name, value in twin.expected_gradients([0]).items() if name.startswith(A)}
    twin.finish(expected)
    twin.flip([B])
    twin.train()
    assert trainable_names(twin.engine) == [f"{B}.weight", f"{B}.bias"]


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
def test_thaw_inside_a_window_raises_and_training_goes_on():
    twin = Twin([A], gradient_accumulation_steps=2, wall_clock_breakdown=True)
    twin.engine.backward(twin.engine(twin.batch(0)))
    twin.engine.step()
    part(twin, B).requires_grad_(True)
    with raises_everywhere(dsx.SwitchError, f"turned on for {B}.weight"):
        twin.engine(twin.batch(1))
    part(twin, B).requires_grad_(False)
    twin.engine.backward(twin.engine(twin.batch(1)))
    part(twin, B).requires_grad_(True)
    with raises_everywhere(dsx.SwitchError, f"turned on for {B}.weight"):
        twin.engine.step()
    part(twin, B).requires_grad_(False)
    twin.finish(twin.expected_gradients([0, 1]))


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_zero_grad_closes_the_window():
    twin = Twin([A])
    twin.engine.backward(twin.engine(twin.batch(5)))
    twin.engine.optimizer.zero_grad()
    twin.select([A, B])
    twin.train()


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("thawed_again", [False, True])
def test_freeze_between_two_forwards_of_one_backward(thawed_again):
    twin = Twin([A, B])
    twin.train()
    first = twin.engine(twin.batch(0))
    part(twin, A).requires_grad_(False)
    second = twin.engine(twin.batch(1))
    part(twin, A).requires_grad_(thawed_again)
    twin.engine.backward((first + second) / 2)
    if not thawed_again:
        twin.reference.select([B])
    expected = twin.expected_gradients([0, 1])
    expected |= {name: value / 2 for name, value in twin.expected_gradients([0]).items() if name.startswith(A)}
    twin.finish(expected)


@pytest.mark.ranks(2)
def test_a_forward_without_backward_does_not_hold_up_a_freeze():
    twin = Twin([A, "embed.weight[3:9]"])
    twin.train()
    twin.engine(twin.batch())
    twin.flip([B, "embed.weight[3:9]"])
    twin.train(2)


def bypass_root(model, inputs):
    return (model.second(torch.tanh(model.first(inputs))) - inputs[:, :1]).square().mean()


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("through_engine", [True, False])
def test_step_follows_a_freeze_for_callers_that_bypass_the_root(through_engine):
    twin = Twin(["*"], make=TwoLayers)
    twin.train()
    twin.flip(["second"])
    loss = bypass_root(twin.model, twin.batch())
    if through_engine:
        twin.engine.backward(loss)
    else:
        loss.backward()
    twin.engine.step()
    twin.reference.step(twin.expected_gradients())
    twin.check()


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
def test_a_thaw_that_no_forward_saw_is_followed_by_the_engines_backward_and_refused_after_a_plain_one():
    twin = Twin(["first"], make=TwoLayers)
    twin.flip(["second"])
    bypass_root(twin.model, twin.batch()).backward()
    with raises_everywhere(dsx.SwitchError, r"second.weight.*refresh_trainable\(\)"):
        twin.engine.step()
    twin.engine.optimizer.refresh_trainable()
    twin.train()
    twin.flip(["first"])
    twin.engine.backward(bypass_root(twin.model, twin.batch()))
    twin.finish(twin.expected_gradients())


@pytest.mark.ranks(2)
def test_step_with_everything_frozen_moves_nothing():
    twin = Twin([A])
    twin.train()
    twin.model.requires_grad_(False)
    twin.engine(twin.batch())
    twin.engine.step()
    twin.check(moved=False)
    twin.flip([A])
    twin.train()


@pytest.mark.ranks(2)
def test_without_auto_refresh_a_change_raises():
    twin = Twin([A], block={"auto_refresh": False})
    twin.flip([B])
    with raises_everywhere(dsx.SwitchError, f"{B}.weight.*auto_refresh is off"):
        twin.engine(twin.batch())
    twin.engine.optimizer.refresh_trainable()
    twin.train()


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_an_unused_parameter_is_stepped_with_a_zero_gradient():
    class Skipping(Net):
        def forward(self, tokens):
            layers, self.layers = self.layers, self.layers[: 2 + self.deep]
            try:
                return super().forward(tokens)
            finally:
                self.layers = layers

    twin = Twin([A, B], make=Skipping)
    for deep in (1, 0, 1):
        Skipping.deep = deep
        twin.train()


@pytest.mark.stages(3, 2, 1)
@pytest.mark.ranks(2)
def test_a_plain_backward():
    twin = Twin([A], gradient_accumulation_steps=2)
    twin.flip([B, "head"])
    for micro in range(2):
        twin.engine(twin.batch(micro)).backward()
        if micro == 0:
            twin.engine.step()
    twin.finish(twin.expected_gradients([0, 1]))


@pytest.mark.stages(3, 2, 0)
@pytest.mark.ranks(2)
def test_a_term_of_the_loss_that_bypasses_the_output_is_averaged_over_the_window_too():
    def gradient(micro_batches):
        engine = initialize(build(), make_config({"trainable": [A]}, gradient_accumulation_steps=micro_batches))
        hidden = []
        engine.module.get_submodule(A).register_forward_hook(lambda _, __, output: hidden.append(output))
        for micro in range(micro_batches):
            engine.backward(engine(own_batch(engine.module)) + hidden.pop().square().mean())
            if micro < micro_batches - 1:
                engine.step()
        return safe_get_full_grad(engine.module.get_submodule(A).weight)

    assert_close(gradient(2), gradient(1))


@NEEDS_COALESCING
@pytest.mark.stages(3, 2, 1)
@pytest.mark.ranks(2)
def test_coalesced_reduction():
    twin = Twin([A])
    twin.flip([B])
    with twin.engine.coalesce_grad_reduction():
        for micro in range(2):
            twin.engine.backward(twin.engine(twin.batch(micro)) / 2)
    twin.finish(twin.expected_gradients([0, 1]))


@needs_deepspeed("0.19.4", "accumulation is always managed")
@pytest.mark.stages(3, 2, 1)
@pytest.mark.ranks(2)
def test_unmanaged_accumulation(stage):
    twin = Twin([A], managed_gradient_accumulation=False)
    twin.flip([B])
    for micro in range(2):
        twin.engine.backward(twin.engine(twin.batch(micro)) / 2)
    if stage == 1:  # nothing has told the engine that the window ends
        twin.engine.optimizer.reduce_gradients()
    twin.finish(twin.expected_gradients([0, 1]))


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_gan_with_two_engines():
    def players():
        return [
            build(lambda out=out: nn.Sequential(nn.Linear(WIDTH, out), nn.Tanh())).to(device()) for out in (WIDTH, 1)
        ]

    def losses(generator, critic, inputs):
        critic.requires_grad_(True)
        yield critic(generator(inputs).detach()).mean() - critic(inputs).mean()
        critic.requires_grad_(False)
        yield -critic(generator(inputs)).mean()

    engines = [initialize(model, make_config()) for model in players()]
    plain = players()
    optimizers = [adamw(model.parameters()) for model in plain]
    with our_warnings() as messages:
        for step in range(3):
            for player, loss in zip((1, 0), losses(*engines, TwoLayers.batch(step, 0, dist.get_rank())), strict=True):
                engines[player].backward(loss)
                engines[player].step()
            everyone = torch.cat([TwoLayers.batch(step, 0, rank) for rank in range(dist.get_world_size())])
            for player, loss in zip((1, 0), losses(*plain, everyone), strict=True):
                optimizers[player].zero_grad()
                loss.backward()
                optimizers[player].step()
            for engine, model in zip(engines, plain, strict=True):
                assert_close(weights(engine.module), dict(model.named_parameters()), **TIGHT)
    assert messages == []


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("on_freeze", "pause", "count"), [("drop", 1, 1), ("keep", 1, 0), ("drop", 6, 0)])
def test_warns_once_when_dropped_state_is_soon_wanted_back(on_freeze, pause, count):
    engine = initialize(build(TwoLayers), make_config({"trainable": ["first"], "on_freeze": on_freeze}))
    with our_warnings() as messages:
        for layer in ["first", "second"] * 2:
            dsx.set_trainable(engine, [layer])
            for _ in range(pause):
                train_step(engine)
    assert len(messages) == count
    assert all("first.weight" in message and "on_freeze" in message for message in messages)


@pytest.mark.ranks(2)
def test_warns_once_about_a_thawed_parameter_that_gets_no_gradient():
    class Starving(TwoLayers):
        def forward(self, inputs):
            return self.second(self.first(inputs).detach()).mean()

    engine = initialize(build(Starving), make_config({"trainable": ["second"]}))
    with our_warnings() as messages:
        train_step(engine)
        engine.module.first.requires_grad_(True)
        for _ in range(2):
            engine.backward(engine(own_batch(engine.module)))
            engine.step()
    (message,) = messages
    assert message.startswith("first.weight, first.bias became trainable but got no gradient")


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_two_forwards_under_reentrant_checkpointing_with_a_set_that_fits_one_bucket():
    twin = Twin(["layers.1"], make=lambda: Net(reentrant=True), zero={"reduce_bucket_size": 10_000})
    for _ in range(2):
        twin.engine.backward((twin.engine(twin.batch(0)) + twin.engine(twin.batch(1))) / 2)
        twin.finish(twin.expected_gradients([0, 1]))


@pytest.mark.stages(3, 2, 1)
@pytest.mark.ranks(3)
def test_an_optimizer_that_counts_steps_in_its_groups():
    class Slowing(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                group["step"] = group.get("step", 0) + 1
                for param in group["params"]:
                    param -= param.grad * group["lr"] / group["step"]

    Twin([A, B, "gain"], optimizer=Slowing).train(3)
