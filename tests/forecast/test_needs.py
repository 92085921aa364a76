"""The forecast takes the worst of what a schedule may do, and advice names all that must change."""

import pytest
import torch

from deepspeed_ext.forecast.advice import advise
from deepspeed_ext.forecast.needs import Given, Job, Needs
from tests.support.mixtures import EXPERTS, MIXTURES
from tests.support.transformers import FAMILIES


def needs(make, block, given=None, ranks=3, **settings):
    with torch.device("meta"):
        model = make()
    config = {"zero_optimization": {"stage": 3, "deepspeed_ext": block}, **settings}
    return Needs(model, Job(config, ranks, False), given or Given())


def test_the_experts_schedule_is_priced_with_its_experts_on_one_rank():
    forecast = needs(MIXTURES["mixtral"], {"schedule": {"type": "experts", "share": 0.1}}).peak
    chosen = [needs(MIXTURES["mixtral"], {"trainable": [f"*.experts[{index}]"]}).peak for index in range(EXPERTS)]
    assert forecast.optimizer == max(peak.optimizer for peak in chosen)


@pytest.mark.parametrize(("optimizer", "is_split"), [("AdamW", True), ("Lamb", False)])
def test_importance_splits_fused_experts_only_for_an_elementwise_optimizer(optimizer, is_split):
    block = {"schedule": {"type": "importance", "fraction": 0.5}}
    schedule = needs(MIXTURES["mixtral"], block, optimizer={"type": optimizer}).forecast.schedule
    assert any("[" in part.label for part in schedule.parts()) == is_split


def test_activations_are_those_of_the_stage_that_keeps_the_most():
    given = Given(sequence_length=64)
    stages = [{"step": 0, "trainable": ["model.embed_tokens"]}, {"step": 5, "trainable": ["*"]}]
    staged = needs(FAMILIES["llama"], {"schedule": {"type": "stages", "stages": stages}}, given)
    first, second = (needs(FAMILIES["llama"], {"trainable": stage["trainable"]}, given) for stage in stages)
    assert staged.activations == second.activations > first.activations


def test_advice_for_more_devices_names_the_batch_size():
    settings = {"ranks": 1, "train_batch_size": 2}
    memory = needs(FAMILIES["llama"], {}, Given(activations=0), **settings).device - 1
    found = advise(needs(FAMILIES["llama"], {}, Given(device_memory=memory, activations=0), **settings))
    assert ["2 devices with train_batch_size 4"] in [advice.changes for advice in found]
