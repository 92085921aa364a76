"""A script that never imports the package, under each launcher."""

import subprocess
import sys

import pytest

from deepspeed_ext.cli import main
from tests.support.ranks import available_ranks, free_port

SCRIPT = """
import os, pathlib, sys
import deepspeed, torch
import neighbour

model = torch.nn.Linear(2, 2)
zero = {"stage": 3, "deepspeed_ext": {"trainable": ["bias"]}}
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW, config=config)
pathlib.Path(os.environ["RANK"]).write_text(" ".join([__name__, type(engine.optimizer).__name__, *sys.argv[1:]]))
"""


@pytest.mark.skipif(available_ranks() < 2, reason="needs 2 GPUs")
@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_under_a_launcher(launcher, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    if launcher == "torchrun":
        command = ["torchrun", *address, "--nproc-per-node=2", "--no-python", "deepspeed-ext", "run", "train.py"]
    else:
        command = ["deepspeed", *address, "--num_gpus=2", "--module", "deepspeed_ext.cli", "run", "-m", "train"]
    subprocess.run([*command, "--help", "-m", "x"], cwd=tmp_path, check=True, timeout=400)
    for rank in range(2):
        local_rank = [f"--local_rank={rank}"] * (launcher == "deepspeed")
        expected = ["__main__", "DynamicStage3Optimizer", *local_rank, "--help", "-m", "x"]
        assert (tmp_path / str(rank)).read_text().split() == expected


@pytest.mark.forked
def test_exit_status_and_missing_targets(tmp_path, capsys):
    (tmp_path / "fails.py").write_text("raise SystemExit(7)")
    with pytest.raises(SystemExit, match="7"):
        main(["run", str(tmp_path / "fails.py")])
    assert sys.path[0] == str(tmp_path)
    for arguments, message in [([], "name a script"), (["absent.py"], "no script"), (["-m", "absent"], "no module")]:
        assert main(["run", *arguments]) == 1
        assert message in capsys.readouterr().err
