from pathlib import Path

import pytest

from tests.commands.job import BADAM, COLUMNS, SHARES, STEPS
from tests.support.ranks import free_port

# flash-attn cannot be built without CUDA, so these are the requirements that train_sft imports, at OpenRLHF's pins.
NEEDS = ["deepspeed==0.19.6", "transformers==5.15.0", "peft", "datasets", "torchdata", "pylatexenc"]
OPTIONS = f"""
    --model.model_name_or_path model --model.pretrain_mode_enable --ds.attn_implementation eager
    --data.dataset data/train.jsonl --data.input_key text --data.max_len 16 --data.max_samples {4 * STEPS}
    --train.batch_size 4 --train.micro_batch_size 1 --train.max_epochs 1 --adam.lr 0.01 --lr_warmup_ratio 0
    --ckpt.save_steps 1 --ckpt.max_num {STEPS + 1} --ckpt.load_enable
""".split()


@pytest.fixture(scope="module")
def environment(new_environment, wheel):
    environment = new_environment("openrlhf")
    environment.pip("install", "--no-compile", "--no-deps", "openrlhf==0.11.2")
    assert "NOT supported" not in environment.install(f"{wheel}[hf]", *NEEDS)
    return environment


def trainer(environment, job, block, stage):
    job.tag = "global_step"

    def train(output, checkpoint):
        if checkpoint:
            (job.folder / output / "latest").write_text(Path(checkpoint).name)
        command = ["deepspeed-ext", "run", "--block", job.write("block.yaml", block), "torchrun", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command += [Path(__file__).with_name("openrlhf_on_cpus.py"), *OPTIONS, "--ds.zero_stage", stage]
        environment.job(job.folder, *command, "--ckpt.path", output, "--ckpt.output_dir", f"{output}-model")

    return train


def test_a_schedule_stops_and_resumes(environment, job):
    block = BADAM | {"drop_rounding": "nearest"}  # or a block would change once more as it leaves
    job.train_stop_and_resume(trainer(environment, job, block, stage=2), final="../resumed-model")
    assert job.parts_trained() == [{3}, {3}, {2}, {2}, {1}, {1}]


def test_columns_stop_and_resume(environment, job):
    job.train_stop_and_resume(trainer(environment, job, COLUMNS, stage=3), final="../resumed-model")
    assert job.shares_of_columns() == SHARES
