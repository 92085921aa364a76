"""Lightning is imported inside the functions, so that only the ranks pay for it."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from deepspeed_ext.config.given import BLOCK_VARIABLE
from tests.frameworks.support import assert_same_weights, moved
from tests.support.engines import adamw, device, make_config, optimizer_class, weights
from tests.support.models import Net, build
from tests.support.trainer import ON_CPU, assert_same_training, start_weights

pytestmark = pytest.mark.every_stage

EPOCHS, STEPS = 3, 2
# What joins in each epoch, with its learning rate.
THAWS = {1: [("layers.2", 3e-3)], 2: [("layers.1.linear", 2e-2), ("layers.1.norm", 5e-3)]}


def batches(rank):
    return [Net.batch(step, 0, rank) for step in range(STEPS)]


def loader():
    return DataLoader(batches(dist.get_rank()), batch_size=None)


def new_module(seed=0):
    from lightning.pytorch import LightningModule

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = build(seed=seed)

        def training_step(self, batch):
            return self.net(batch)

        def validation_step(self, batch):
            self.log("loss", self.net(batch), batch_size=1)

        def configure_optimizers(self):
            return adamw([param for param in self.parameters() if param.requires_grad])

    return Module()


def new_trainer(directory, finetuning=True, **strategy):
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DeepSpeedStrategy

    class OnAnyDevice(DeepSpeedStrategy):
        def setup_environment(self):
            """Lightning's own refuses the CPU. The process group is already up."""
            self.set_world_ranks()

    class Thaw(BaseFinetuning):
        def setup(self, trainer, pl_module, stage):
            """Lightning's own refuses DeepSpeed."""
            self.freeze_before_training(pl_module)

        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.net.layers)

        def finetune_function(self, pl_module, epoch, optimizer):
            for name, lr in THAWS.get(epoch, ()):
                self.unfreeze_and_add_param_group(pl_module.net.get_submodule(name), optimizer, lr)

    # DeepSpeed wants an index, even of the CPU.
    devices = [torch.device("cpu" if ON_CPU else "cuda", rank) for rank in range(dist.get_world_size())]
    environment = LightningEnvironment()
    return Trainer(
        devices=len(devices),
        strategy=OnAnyDevice(
            **strategy or {"config": make_config()}, parallel_devices=devices, cluster_environment=environment
        ),
        callbacks=[Thaw(), ModelCheckpoint(directory, "{epoch}", save_top_k=-1)] if finetuning else [],
        max_epochs=EPOCHS,
        default_root_dir=directory,
        limit_val_batches=0 if finetuning else None,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


@mock.patch.dict(os.environ)  # Lightning removes WORLD_SIZE when it ends
def fit(module, directory, resume=None):
    trainer = new_trainer(directory)
    trainer.fit(module, loader(), ckpt_path=resume)
    assert isinstance(trainer.strategy.model.optimizer, optimizer_class(trainer.strategy.model))
    return weights(module.net)


@mock.patch.dict(os.environ)
def validate(module, directory, checkpoint):
    (metrics,) = new_trainer(directory, finetuning=False).validate(module, loader(), checkpoint, verbose=False)
    return metrics["loss"]


def in_plain_pytorch():
    net = build().to(device())
    net.layers.requires_grad_(False)
    optimizer = adamw([param for param in net.parameters() if param.requires_grad])
    for epoch in range(EPOCHS):
        for name, lr in THAWS.get(epoch, ()):
            optimizer.add_param_group({"params": net.get_submodule(name).requires_grad_().parameters(), "lr": lr})
        for of_each_rank in zip(*map(batches, range(dist.get_world_size())), strict=True):
            optimizer.zero_grad()
            net(torch.cat(of_each_rank)).backward()
            optimizer.step()
    return net.requires_grad_(False)


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_finetuning_in_stages_resumes_and_validates(tmp_path):
    start, reference = start_weights(build()), in_plain_pytorch()
    loss = sum(reference(batch).item() for batch in batches(dist.get_rank())) / STEPS
    end = fit(trained := new_module(), tmp_path / "unbroken")
    assert moved(end, start) == {name for name in start if not name.startswith("layers.0.")}
    assert_same_training(end, dict(reference.named_parameters()), start)

    # This checkpoint has a param group that the new optimizer lacks, and more are added after it.
    resumed = fit(new_module(seed=1), tmp_path / "resumed", tmp_path / "unbroken" / "epoch=1.ckpt")
    assert_same_weights(resumed, end)

    last = tmp_path / "unbroken" / "epoch=2.ckpt"
    for module in (new_module(seed=2), trained):
        assert validate(module, tmp_path, last) == pytest.approx(loss, abs=1e-5)
        assert_same_weights(weights(module.net), end)


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
def test_a_given_block_reaches_a_config_that_lightning_builds(tmp_path):
    block = '{"schedule": {"type": "badam", "every": 3, "order": "descending"}}'
    start, module = start_weights(build()), new_module()
    with mock.patch.dict(os.environ, {BLOCK_VARIABLE: block}):
        trainer = new_trainer(tmp_path, finetuning=False, stage=3, logging_batch_size_per_gpu=4)
        trainer.fit(module, loader())
        end = weights(module.net)
        assert trainer.validate(module, loader(), "best", verbose=False)[0]["loss"] > 0
    assert moved(end, start) == {name for name in start if name.startswith(("layers.1.", "layers.2."))}
