"""The optimizers that Trainer builds for ``optim=`` give the weights of the same optimizers in plain PyTorch."""

import pytest
import torch
from transformers import Trainer

from tests.support.engines import device, weights
from tests.support.models import build
from tests.support.trainer import (
    BATCH,
    CLIP,
    arguments,
    assert_same_training,
    auto_config,
    clean_state,
    start_weights,
    train,
)
from tests.support.transformers import FAMILIES, collate, samples

pytestmark = pytest.mark.every_stage

LOW_RANK = {"optim_target_modules": ["mlp"], "optim_args": "rank=2, update_proj_gap=2"}
OPTIONS = {"adafactor": {}, "galore_adamw": LOW_RANK, "galore_adafactor": LOW_RANK, "apollo_adamw": LOW_RANK}
STEPS = 3


@pytest.mark.every_stage(2, optim="galore_adamw")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("optim", OPTIONS)
def test_it_trains_and_resumes_as_in_pytorch(optim, tmp_path):
    data = samples("llama", STEPS * BATCH)
    options = {"optim": optim, "lr_scheduler_type": "constant", "learning_rate": 1e-3, **OPTIONS[optim]}
    for seed, resume in enumerate([None, tmp_path / "checkpoint-1"]):
        model = build(FAMILIES["llama"], seed)
        with clean_state():
            args = arguments(tmp_path, auto_config({}), STEPS if resume else 1, save_strategy="steps", **options)
            train(model, args, data, resume=resume)

    plain = build(FAMILIES["llama"]).to(device())
    start = start_weights(plain)
    with clean_state():
        optimizer = Trainer(plain, arguments(tmp_path, None, STEPS, **options)).create_optimizer()
    for step in range(STEPS):
        optimizer.zero_grad()
        plain(**collate(data[step * BATCH : (step + 1) * BATCH], device())).loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), CLIP)
        optimizer.step()
    assert_same_training(weights(model), dict(plain.named_parameters()), start)
