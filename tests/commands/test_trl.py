from pathlib import Path

import pytest

from tests.commands.environment import TORCH
from tests.commands.job import BADAM, STEPS
from tests.support.ranks import free_port

SETTINGS = {
    "model_name_or_path": "model",
    "dataset_name": "data",
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "weight_decay": 0.1,
    "max_steps": STEPS,
    "save_steps": 1,
    "report_to": "none",
    "bf16": False,
    "use_cpu": True,
}


@pytest.fixture(scope="module")
def environment(new_environment, wheel):
    environment = new_environment("trl")
    environment.pip("install", "--no-compile", TORCH)
    assert "NOT supported" not in environment.install(f"{wheel}[hf]", "trl", "bitsandbytes")
    return environment


def accelerate_yaml(**deepspeed_config):
    return {
        "distributed_type": "DEEPSPEED",
        "num_processes": 2,
        "main_process_ip": "127.0.0.1",
        "main_process_port": free_port(),
        "deepspeed_config": {"zero_stage": 3, "gradient_accumulation_steps": 2, "zero3_save_16bit_model": True}
        | deepspeed_config,
    }


def test_a_schedule_in_accelerates_yaml_stops_and_resumes(environment, job):
    def train(output, checkpoint):
        job.write("accelerate.yaml", accelerate_yaml(deepspeed_ext=BADAM))
        job.write("job.yaml", SETTINGS | {"output_dir": output, "resume_from_checkpoint": checkpoint})
        command = ["trl", "sft", "--config", "job.yaml", "--accelerate_config", "accelerate.yaml"]
        environment.job(job.folder, "deepspeed-ext", "run", "--block", "accelerate.yaml", *command)

    job.train_stop_and_resume(train)
    assert job.parts_trained() == [{3}, {3}, {2}, {2}, {1}, {1}]


@pytest.mark.parametrize("zero_stage", [3, 2], ids="zero{}".format)
def test_qlora(environment, job, zero_stage):
    command = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert (
        environment.job(job.folder, *command, Path(__file__).with_name("qlora.py"), zero_stage).count("QLoRA agrees")
        == 2
    )
