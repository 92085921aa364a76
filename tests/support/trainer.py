"""Trainer and Accelerate on real ranks, and the same run in unsharded PyTorch."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from torch.testing import assert_close
from torch.utils.data import SequentialSampler
from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tests.support.engines import device, is_partitioned, make_config, optimizer_class, weights
from tests.support.models import build
from tests.support.reference import Reference
from tests.support.transformers import collate

BATCH = 12  # samples in a step, on any world size
SETTINGS = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}
CLIP = 0.5
ON_CPU = not torch.cuda.is_available()


@contextlib.contextmanager
def clean_state():
    """Accelerate and transformers keep the last config in globals and in the environment."""
    with mock.patch.dict(os.environ):
        try:
            yield
        finally:
            unset_hf_deepspeed_config()
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def auto_config(block, json_optimizer=False, **zero):
    """What people write for Trainer: "auto" wherever it is allowed."""
    auto = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    top = {**dict.fromkeys(auto, "auto"), "bf16": {"enabled": "auto"}}
    if json_optimizer:
        params = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
        top["optimizer"] = {"type": "AdamW", "params": {**params, "torch_adam": True}}
    return make_config(block, {"stage3_gather_16bit_weights_on_model_save": True, **zero}, **top)


def arguments(directory, config, steps, **overrides):
    return TrainingArguments(
        **{
            "output_dir": str(directory),
            "use_cpu": ON_CPU,
            "deepspeed": config,
            "max_steps": steps,
            "per_device_train_batch_size": BATCH // 2 // dist.get_world_size(),
            "gradient_accumulation_steps": 2,
            "optim": "adamw_torch",
            "learning_rate": SETTINGS["lr"],
            "adam_epsilon": SETTINGS["eps"],
            "weight_decay": SETTINGS["weight_decay"],
            "max_grad_norm": CLIP,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            "remove_unused_columns": False,
            **overrides,
        }
    )


class InOrderTrainer(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        # The plain mean loss. How Trainer counts tokens differs from model to model, and is not under test.
        self.model_accepts_loss_kwargs = False

    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)


def train(model, args, data, trainer_class=InOrderTrainer, resume=None, **options):
    trainer = trainer_class(model, args, train_dataset=data, data_collator=collate, **options)
    trainer.train(resume_from_checkpoint=resume)
    assert isinstance(trainer.model_wrapped.optimizer, optimizer_class(trainer.model_wrapped))
    return trainer


def start_weights(model):
    """Under zero.Init a model starts from other random numbers than a plain one with the same seed."""
    if is_partitioned(model):
        return weights(model)
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def unsharded(make, start, data, selections, total=None, decay_everything=False, on_freeze="drop", loss=None):
    """The weights after training on each selection for a step, with Trainer's groups and linear decay."""
    unset_hf_deepspeed_config()
    model = build(make).to(device()).train()
    for name, param in model.named_parameters():
        param.data.copy_(start[name])
    groups = [{"params": []}, {"params": [], "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, **SETTINGS)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (total or len(selections)))

    def group_of(name):
        return int(not decay_everything and (model.get_parameter(name).dim() == 1 or "bias" in name))

    reference = Reference(model, optimizer, group_of, CLIP)
    for step, patterns in enumerate(selections):
        reference.select(patterns, on_freeze)
        batch = collate(data[step * BATCH : (step + 1) * BATCH], device())
        reference.step(reference.gradients([loss(model, batch) if loss else model(**batch)["loss"]]))
        scheduler.step()
    return {name: param.detach() for name, param in model.named_parameters()}


def assert_same_training(actual, expected, start):
    """Close where the reference moved, and bit-identical where it did not."""
    assert any(not torch.equal(expected[name], start[name].to(device())) for name in start)
    for name, value in expected.items():
        still = torch.equal(value, start[name].to(device()))
        tolerance = {"atol": 0, "rtol": 0} if still else {"atol": 2e-5, "rtol": 0}
        assert_close(actual[name].to(device()), value, **tolerance, msg=lambda text, name=name: f"{name}: {text}")
