import pytest

from tests.commands.job import BADAM, COLUMNS, SHARES, STEPS
from tests.support.ranks import free_port

OPTIONS = f"""
    --model model --model_type llama --template dummy --use_chat_template false --tuner_type full --torch_dtype float32
    --dataset data/train.jsonl --split_dataset_ratio 0 --dataloader_num_workers 0 --deepspeed ds.json
    --per_device_train_batch_size 1 --gradient_accumulation_steps 2 --learning_rate 0.01 --max_steps {STEPS}
    --save_steps 1 --add_version false --create_checkpoint_symlink false --report_to none --check_model false
    --use_hf true --use_cpu true --bf16 false --fp16 false --ddp_backend gloo --external_plugins on_cpus.py
""".split()


@pytest.fixture(scope="module")
def environment(new_environment, wheel):
    environment = new_environment("ms-swift")
    assert "NOT supported" not in environment.install(f"{wheel}[hf]", "ms-swift>=4.6", "deepspeed==0.18.9")
    return environment


def trainer(environment, job, block):
    (job.folder / "on_cpus.py").write_text("import deepspeed\n\ndeepspeed.init_distributed()\n")

    def train(output, checkpoint):
        command = ["deepspeed-ext", "run", "--block", job.write("block.yaml", block), "swift", "sft", *OPTIONS]
        command += ["--output_dir", output, *(["--resume_from_checkpoint", checkpoint] if checkpoint else [])]
        ranks = {"NPROC_PER_NODE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        environment.job(job.folder, *command, **ranks)

    return train


def test_a_schedule_stops_and_resumes(environment, job):
    job.train_stop_and_resume(trainer(environment, job, BADAM), final=f"checkpoint-{STEPS}")
    assert job.parts_trained() == [{3}, {3}, {2}, {2}, {1}, {1}]


def test_columns_stop_and_resume(environment, job):
    job.write_deepspeed_config(stage=2)
    job.train_stop_and_resume(trainer(environment, job, COLUMNS), final=f"checkpoint-{STEPS}")
    assert job.shares_of_columns() == SHARES
