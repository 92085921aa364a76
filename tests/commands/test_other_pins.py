"""Frameworks whose pins the package only has to fit."""

import json
from pathlib import Path

import pytest

from tests.commands.environment import TORCH
from tests.commands.job import BADAM
from tests.support.ranks import free_port


@pytest.fixture(scope="module")
def environment(new_environment):
    environment = new_environment("other")
    # OpenRLHF pins flash-attn, whose setup.py imports these to tell even its requirements.
    environment.pip("install", "--no-compile", TORCH, "setuptools", "wheel", "numpy", "psutil")
    return environment


def test_the_resolver_finds_versions_for_all_that_openrlhf_needs(environment, wheel, tmp_path):
    options = ["--dry-run", "--no-build-isolation", "--report", tmp_path / "report.json"]
    command = ["python", "-m", "pip", "install", *options, "--upgrade", f"{wheel}[hf]", "openrlhf>=0.11.2"]
    environment.pip("uninstall", "--yes", "deepspeed-ext")
    environment.run(*command, cwd=tmp_path, variables={"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"})
    chosen = {
        item["metadata"]["name"]: item["metadata"]["version"] for item in read(tmp_path / "report.json")["install"]
    }
    print({name: chosen.get(name) for name in ("openrlhf", "deepspeed", "transformers", "peft")})
    assert {"deepspeed-ext", "openrlhf"} <= {name.replace("_", "-") for name in chosen}


def test_the_core_and_plan_work_beside_transformers_4(environment, wheel, job):
    report = environment.install(wheel, "transformers==4.57.*", "accelerate", "peft==0.18.1")
    assert report.count("NOT supported") == 1 and "deepspeed_ext.hf needs" in report
    job.write_deepspeed_config(stage=3, deepspeed_ext=BADAM)
    plan = environment.run("deepspeed-ext", "plan", "model", "--config=ds.json", "--world-size=2", cwd=job.folder)
    assert "model.layers.3" in plan
    refusal = environment.run("python", "-c", "import deepspeed_ext.hf", cwd=job.folder, check=False)
    assert "UnsupportedError: deepspeed_ext.hf needs transformers>=5.6" in refusal

    def train(output, checkpoint):
        command = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        script = [Path(__file__).with_name("trainer.py"), output, *filter(None, [checkpoint])]
        environment.job(job.folder, "deepspeed-ext", "run", *command, *script, TEST_START_AS_ON_GPUS="1")

    job.train_stop_and_resume(train)
    assert job.parts_trained() == [{3}, {3}, {2}, {2}, {1}, {1}]


def read(path):
    return json.loads(path.read_text())
