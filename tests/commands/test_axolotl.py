from pathlib import Path

import pytest
import torch

from tests.commands.environment import TORCH
from tests.commands.job import BADAM, STEPS, VOCABULARY
from tests.support.engines import assert_same_bits
from tests.support.ranks import free_port

SETTINGS = {
    "plugins": ["deepspeed_ext.axolotl.DeepSpeedExtPlugin", "axolotl_on_cpu.Plugin"],
    "base_model": "model",
    "deepspeed": "ds.json",
    "datasets": [{"path": "data/train.jsonl", "type": "completion"}],
    "dataset_prepared_path": "prepared",
    "dataset_num_proc": 1,
    "sequence_len": 16,
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "optimizer": "adamw_torch",
    "learning_rate": 0.01,
    "weight_decay": 0.1,
    "warmup_steps": 0,
    "max_steps": STEPS,
    "save_steps": 1,
    "save_total_limit": STEPS,
    "gradient_checkpointing": True,
    "bf16": False,
    "float32": True,
}
OUTSIDE_LAYERS = {"model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"}


@pytest.fixture(scope="module")
def environment(new_environment, wheel):
    environment = new_environment("axolotl")
    environment.pip("install", "--no-compile", TORCH)
    assert "NOT supported" not in environment.install(f"{wheel}[hf]", "axolotl[deepspeed]")
    return environment


def trainer(environment, job, prefix=(), check=True, **settings):
    def train(output, checkpoint):
        job.write("job.yml", SETTINGS | settings | {"output_dir": output, "resume_from_checkpoint": checkpoint})
        ranks = ["--launcher=torchrun", "--", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
        command = [*prefix, "axolotl", "train", "job.yml", *ranks, f"--master_port={free_port()}"]
        return environment.job(job.folder, *command, check=check, TEST_START_AS_ON_GPUS="1")

    return train


def test_its_lisa_keys_become_a_schedule_that_resumes(environment, job):
    job.train_stop_and_resume(trainer(environment, job, lisa_n_layers=2, lisa_step_interval=2))
    parts = job.parts_trained()
    assert all(len(step - OUTSIDE_LAYERS) == 2 and step > OUTSIDE_LAYERS for step in parts)
    assert parts[0::2] == parts[1::2] and len(set(map(frozenset, parts))) > 1


@pytest.mark.parametrize("zero_stage", [3, 2], ids="zero{}".format)
def test_a_range_of_rows_trains_and_the_others_keep_their_bits(environment, job, zero_stage):
    job.write_deepspeed_config(zero_stage)
    patterns = ["^lm_head.weight$[32:]", "^model.embed_tokens.weight$[:10]", "model.layers.1.mlp"]
    job.train_stop_and_resume(trainer(environment, job, unfrozen_parameters=patterns))
    assert job.parts_trained() == [{1, "lm_head.weight", "model.embed_tokens.weight"}] * STEPS
    start, end = job.weights(0), job.weights(STEPS)
    rows = torch.arange(VOCABULARY)
    for name, trains in [("lm_head.weight", rows >= 32), ("model.embed_tokens.weight", rows < 10)]:
        assert_same_bits(end[name][~trains], start[name][~trains], name)
        assert (end[name] != start[name]).any(dim=1)[trains][1:].all()  # the padding's embedding is zero, and stays so


def test_a_block_in_its_yaml_rotates_what_is_unfrozen(environment, job):
    block, patterns = (
        {"schedule": BADAM["schedule"] | {"always": "auto"}},
        ["model.layers.[02].mlp", "lm_head.weight[32:]"],
    )
    trainer(environment, job, deepspeed_ext=block, unfrozen_parameters=patterns)("unbroken", None)
    assert job.parts_trained() == [{layer, "lm_head.weight"} for layer in (2, 2, 0, 0, 2, 2)]
    assert_same_bits(job.weights(STEPS)["lm_head.weight"][:32], job.weights(0)["lm_head.weight"][:32])


def test_run_gives_it_a_block_without_the_plugin(environment, job):
    prefix = ["deepspeed-ext", "run", "--block", job.write("block.yaml", BADAM)]
    trainer(environment, job, prefix, plugins=SETTINGS["plugins"][1:])("unbroken", None)
    assert job.parts_trained() == [{3}, {3}, {2}, {2}, {1}, {1}]


def test_two_selections_are_an_error(environment, job):
    train = trainer(environment, job, check=False, deepspeed_ext=BADAM, lisa_n_layers=2, lisa_step_interval=2)
    assert "axolotl's lisa_n_layers and the block's schedule each say what trains" in train("unbroken", None)
    assert not list(job.folder.glob("unbroken/checkpoint-*"))


def test_the_plugin_keeps_a_schedule_to_the_patterns_and_its_block_to_the_job(environment, job):
    environment.run("python", Path(__file__).with_name("axolotl_jobs.py"), cwd=job.folder)
