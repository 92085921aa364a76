"""``torch.compile``, in the three ways that people turn it on. It is slow, so only ``make test-compile`` runs it."""

import os

import pytest
import torch
from torch._dynamo.utils import counters

from tests.support import trainer as support
from tests.support.engines import weights
from tests.support.models import build
from tests.support.transformers import FAMILIES, samples

BACKEND = os.environ.get("TEST_COMPILE")
COLUMNS = [f"model.layers.{layer}.self_attn.q_proj.weight[:, {layer},5]" for layer in range(3)]
SETS = [["model.layers.2"], COLUMNS, ["model.layers.1.mlp", "lm_head.weight[-4:]", *COLUMNS], ["model.layers.2"]]

pytestmark = pytest.mark.skipif(not BACKEND, reason="set TEST_COMPILE to a backend, such as inductor")


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize(
    ("what", "zero_stage"), [("engine", 3), ("engine", 2), ("layers", 3), ("layers", 2), ("model", 2)]
)
def test_a_compiled_job_switches_and_resumes_as_unsharded_pytorch(what, zero_stage, tmp_path):
    data = samples("llama", len(SETS) * support.BATCH)
    schedule = {"type": "stages", "stages": [{"step": step, "trainable": each} for step, each in enumerate(SETS)]}

    def train(resume=None):
        model = build(FAMILIES["llama"])
        start, options = support.start_weights(model), {"save_strategy": "steps", "save_steps": 2}
        if what == "layers":
            for layer in model.model.layers:
                layer.compile(backend=BACKEND)
        elif what == "engine":  # Trainer has Accelerate call engine.compile
            options["torch_compile_backend"] = BACKEND
        with support.clean_state():
            config = support.auto_config({"schedule": schedule}, stage=zero_stage)
            args = support.arguments(tmp_path, config, len(SETS), **options)
            support.train(
                torch.compile(model, backend=BACKEND) if what == "model" else model, args, data, resume=resume
            )
        return start, weights(model)

    start, end = train()
    assert counters["stats"]["unique_graphs"]
    expected = support.unsharded(FAMILIES["llama"], start, data, SETS)
    support.assert_same_training(end, expected, start)
    support.assert_same_training(train(str(tmp_path / "checkpoint-2"))[1], expected, start)
