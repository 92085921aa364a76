"""An optimizer's own methods that edit its parameters between steps reach the model's weights."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from schedulefree import AdamWScheduleFree
from torch.testing import assert_close

import deepspeed_ext as dsx
from benchmarks.traffic import Traffic
from tests.support.engines import BF16, device, raises_everywhere
from tests.support.twin import Twin
from tests.support.whole_tensors import MATRICES, WholeTwin, two_groups

pytestmark = pytest.mark.every_stage


def schedule_free(params):
    optimizer = AdamWScheduleFree(params, lr=1e-2, eps=1e-3, warmup_steps=3, weight_decay=0.1)
    optimizer.train()
    return optimizer


def call_on_both(twin, method):
    getattr(twin.engine.basic_optimizer, method)()
    reference = twin.reference
    getattr(reference.optimizer, method)()
    for unit in reference.active:
        reference.weight(unit).copy_(reference.masters[unit].data)
    twin.check()
    with torch.no_grad():
        assert_close(twin.engine(twin.batch()), reference.model(twin.batch()))


@pytest.mark.every_stage(0, 1, 2, settings={})
@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("settings", [{}, {"keep": "all", **BF16}], ids=["fp32", "bf16, kept"])
def test_schedule_free_evaluates_with_its_average(settings):
    twin = Twin(["layers.0", "embed.weight[9:]"], optimizer=schedule_free, **settings)
    for patterns in (["layers.1.linear.weight[:, 2:5]", "layers.0", "embed.weight[7:11]"], ["layers.0", "gain"]):
        twin.train(3)
        before = twin.engine(twin.batch()).item()
        call_on_both(twin, "eval")
        assert twin.engine(twin.batch()).item() != before
        with raises_everywhere(dsx.SwitchError, r"call optimizer.train\(\) before this switch"):
            dsx.set_trainable(twin.engine, patterns, "keep")
        call_on_both(twin, "train")
        twin.select(patterns, "keep")
    with Traffic() as traffic:
        twin.engine.optimizer.train()
    assert traffic.collectives == []


def evaluate_and_save(folder, stage):
    twin = Twin(["layers.0", "embed.weight[9:]"], optimizer=schedule_free, zero={"stage": stage})
    twin.train(3)
    call_on_both(twin, "eval")
    twin.engine.save_checkpoint(folder)
    saved = dsx.checkpoint.read_state_dict(folder)
    assert_close(saved, {name: param.data.cpu() for name, param in twin.reference.params.items()})
    if dist.get_rank() == 0:
        torch.save(
            twin.reference.model.state_dict()
            | {"reference": twin.reference.masters, "optimizer": twin.reference.optimizer},
            folder / "twin",
        )


def resume_and_train(folder, stage):
    twin = Twin(["layers.0", "embed.weight[9:]"], optimizer=schedule_free, zero={"stage": stage})
    twin.engine.load_checkpoint(folder)
    saved = torch.load(folder / "twin", map_location=device(), weights_only=False)
    twin.reference.masters, twin.reference.optimizer = saved.pop("reference"), saved.pop("optimizer")
    twin.reference.model.load_state_dict(saved)
    twin.resync()
    call_on_both(twin, "train")
    twin.train(2)


@pytest.mark.stages(3)
@pytest.mark.parametrize(("first", "second"), [((3, 2), (1, 3)), ((2, 1), (0, 2))])
def test_a_save_after_eval_has_the_average_and_resumes_on_other_ranks(launch, first, second, tmp_path):
    for run, (stage, size) in ((evaluate_and_save, first), (resume_and_train, second)):
        launch(size, run, folder=tmp_path, stage=stage)


class Shrinks(torch.optim.SGD):
    def step(self):
        self.shrink(0.99)
        super().step()

    def shrink(self, factor):
        for group in self.param_groups:
            for param in group["params"]:
                param.data.sub_(param.data.mean(), alpha=1 - factor)
        return factor

    def rate(self):
        return self.param_groups[0]["lr"]


def shrinks(model, per_tensor):
    optimizer = Shrinks(two_groups(model), lr=0.1)
    optimizer.per_tensor_update = per_tensor
    return optimizer


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("per_tensor", [False, True])
def test_any_method_gets_whole_tensors_and_one_that_ignores_them_is_local(per_tensor):
    twin = WholeTwin(partial(shrinks, per_tensor=per_tensor), {MATRICES[0]: [1, 4], "head.weight": None}, **BF16)
    twin.train()
    if dist.get_rank() == 0:
        assert twin.engine.basic_optimizer.rate() == 0.1
    with torch.inference_mode():
        assert twin.engine.optimizer.shrink(factor=0.5) == 0.5
    twin.reference.optimizer.shrink(0.5)
    twin.reference.write()
    twin.check()
    twin.train()
    assert not any(group["params"] for group in twin.engine.optimizer.param_groups)


@pytest.mark.ranks(2)
def test_a_method_that_fails_on_one_rank_fails_on_all():
    twin = WholeTwin(partial(shrinks, per_tensor=True), dict.fromkeys(MATRICES))
    with raises_everywhere(dsx.DeepSpeedExtError, r"on rank 1: the optimizer's shrink\(\) failed.*Load a checkpoint"):
        twin.engine.optimizer.shrink(None if dist.get_rank() else 0.5)
