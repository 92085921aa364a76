"""PEFT changes flags for its own ends. That never widens the selection."""

import contextlib

import peft.functional
import pytest
import torch

import deepspeed_ext as dsx
from tests.support.engines import initialize, make_config, trainable_names
from tests.support.layers import inputs, layers, moved, train

pytestmark = pytest.mark.every_stage


def lora():
    return peft.LoraConfig(r=2, target_modules=["0", "1", "2"], modules_to_save=["3"], init_lora_weights=False)


def names(layer, adapter="default"):
    return [f"base_model.model.{layer}.lora_{side}.{adapter}.weight" for side in "AB"]


def start(selection=("1.lora_*.default",)):
    model = peft.get_peft_model(layers(), lora())
    dsx.set_trainable(model, list(selection))
    model.add_adapter("ref", lora())
    return initialize(model, make_config())


@contextlib.contextmanager
def between(enter, leave):
    enter()
    yield
    leave()


REFERENCE_PASSES = {
    "set_adapter": lambda m: between(lambda: m.set_adapter("ref"), lambda: m.set_adapter("default")),
    "adapter layers": lambda m: between(m.disable_adapter_layers, m.enable_adapter_layers),
    "inference mode": lambda m: between(
        lambda: m.base_model.set_adapter("default", True), lambda: m.set_adapter("default")
    ),
    "functional": lambda m: between(*(lambda n=n: peft.functional.set_adapter(m, n) for n in ("ref", "default"))),
    "disable_adapter": lambda m: m.disable_adapter(),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", REFERENCE_PASSES)
def test_a_reference_pass_keeps_the_selection(how):
    def with_reference(engine, steps):
        for step in range(steps):
            output = engine(inputs(step))
            with REFERENCE_PASSES[how](engine.module), torch.no_grad():
                reference = engine(inputs(step))
            engine.backward((output - reference - 1).square().mean())
            engine.step()

    engine = start()
    assert list(moved(engine, train=with_reference)) == names(1)
    assert dsx.summary(engine).switches == 0
    dsx.set_trainable(engine, ["0.weight[1]"])  # nothing of the adapter
    assert moved(engine, train=with_reference) == {"base_model.model.0.base_layer.weight": [1]}


@pytest.mark.ranks(2)
def test_adding_an_adapter_or_naming_the_active_one_widens_nothing():
    engine = start()
    engine.module.set_adapter("default")
    assert list(moved(engine)) == names(1)
    dsx.set_trainable(engine, ["0.weight"])
    engine.module.add_adapter("third", lora())
    assert not any(param.requires_grad for name, param in engine.module.named_parameters() if "default" in name)
    assert engine.module.base_model.model[0].base_layer.weight.requires_grad


@pytest.mark.ranks(2)
def test_an_adapter_without_modules_to_save_leaves_their_originals_frozen():
    model = peft.get_peft_model(layers(), lora())
    model.add_adapter("small", peft.LoraConfig(r=2, target_modules=["1"], init_lora_weights=False))
    engine = initialize(model, make_config())
    model.set_adapter("small")
    assert list(moved(engine)) == names(1, "small")


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_adapters_that_take_turns_each_keep_their_selection_across_a_resume(tmp_path):
    engine, resumed = start(), start(["*.lora_*"])
    train(engine)
    dsx.set_trainable(engine, ["1.lora_*.default", "2.lora_*.ref"])
    engine.module.set_adapter("ref")
    assert list(moved(engine)) == names(2, "ref")
    engine.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    for run in (engine, resumed):
        run.module.set_adapter("default")
        assert list(moved(run)) == names(1)


@pytest.mark.ranks(2)
def test_an_adapter_of_which_nothing_was_selected_trains_whole_when_it_is_asked_for():
    engine = start(["0.weight"])
    for adapter in ("default", "ref"):
        engine.module.set_adapter(adapter)
        train(engine)
        assert sum(f".{adapter}." in name for name in trainable_names(engine)) == 8


def test_a_model_that_is_not_ours_is_left_to_peft():
    model = peft.get_peft_model(layers(), lora()).requires_grad_(False)
    model.set_adapter("default")
    assert sum(param.requires_grad for param in model.parameters()) == 8
