import pytest

from tests.commands.job import BADAM, STEPS
from tests.support.ranks import free_port

SETTINGS = {
    "model_name_or_path": "model",
    "stage": "pt",
    "do_train": True,
    "finetuning_type": "full",
    "deepspeed": "ds.json",
    "dataset": "words",
    "dataset_dir": "data",
    "cutoff_len": 8,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "weight_decay": 0.1,
    "max_steps": STEPS,
    "save_steps": 1,
    "report_to": "none",
    "use_cpu": True,
}


@pytest.fixture(scope="module")
def environment(new_environment, wheel):
    environment = new_environment("llama-factory")
    assert "NOT supported" not in environment.install(f"{wheel}[hf]", "llamafactory")
    return environment


def trainer(environment, job, block, **settings):
    job.write("data/dataset_info.json", {"words": {"file_name": "train.jsonl", "columns": {"prompt": "text"}}})

    def train(output, checkpoint):
        job.write("job.yaml", SETTINGS | settings | {"output_dir": output, "resume_from_checkpoint": checkpoint})
        command = ["deepspeed-ext", "run", "--block", job.write("block.yaml", block), "llamafactory-cli", "train"]
        ranks = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2", "MASTER_PORT": str(free_port())}
        environment.job(job.folder, *command, "job.yaml", MASTER_ADDR="127.0.0.1", TEST_START_AS_ON_GPUS="1", **ranks)

    return train


def test_a_schedule_stops_and_resumes(environment, job):
    job.train_stop_and_resume(trainer(environment, job, BADAM))
    assert job.parts_trained() == [{3}, {3}, {2}, {2}, {1}, {1}]


def test_freeze_fine_tuning_works_as_it_is(environment, job):
    job.write_deepspeed_config(stage=2)
    job.train_stop_and_resume(trainer(environment, job, {}, finetuning_type="freeze", freeze_trainable_layers=2))
    assert job.parts_trained() == [{2, 3}] * STEPS
