"""Checkpoints that earlier code wrote still resume exactly, and the scripts that were saved with them still run."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.checkpoint import format_1, released_run

pytestmark = pytest.mark.every_stage


@pytest.mark.ranks(1, 2)
def test_a_released_checkpoint_continues_as_the_unbroken_run_did():
    engine = released_run.start()
    _, client_state = engine.load_checkpoint(released_run.FIXTURE)
    assert (engine.global_steps, client_state) == (released_run.SAVED_AT, released_run.CLIENT_STATE)
    released_run.train(engine, released_run.LAST_STEP)
    state = released_run.whole_state(engine)
    engine.destroy()
    # The run was recorded on CPUs. On a GPU torch's optimizer may multiply and divide in another order.
    tolerance = 0 if engine.device.type == "cpu" else 1e-6
    assert_close(state, load_file(released_run.FIXTURE / "continued.safetensors"), rtol=tolerance, atol=tolerance)


def saved_weights(fixture, dtype):
    """Returns what the engine held at the save: the master of a weight where there was one, and else the weight."""
    state = load_file(fixture / "expected.safetensors")
    names = [key.removeprefix("weight/") for key in state if key.startswith("weight/")]
    weights = {name: state.get(f"master/{name}", state[f"weight/{name}"]) for name in names}
    if fixture == format_1.FIXTURE:  # Its record has only the parameters, and its save left the base model out.
        weights |= {"head.weight": weights["embed.weight"], "calls": torch.full((12,), 3)}
        del weights["base.weight"], weights["base.bias"]
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in weights.items()}


@pytest.mark.parametrize("fixture", [format_1.FIXTURE, released_run.FIXTURE], ids=lambda path: path.name)
@pytest.mark.parametrize(
    ("script", "options", "dtype"),
    [
        ("zero_to_fp32.py", [], torch.float32),
        ("zero_to_torch.py", ["--dtype", "fp16", "--safe_serialization"], torch.float16),
    ],
    ids=["zero_to_fp32", "zero_to_torch"],
)
def test_the_saved_scripts_write_the_saved_weights(fixture, script, options, dtype, tmp_path):
    subprocess.run([sys.executable, fixture / script, fixture, tmp_path, *options], check=True, timeout=400)
    written = load_file(tmp_path / "model.safetensors") if options else torch.load(tmp_path / "pytorch_model.bin")
    assert_close(written, saved_weights(fixture, dtype), rtol=0, atol=0)
