"""``deepspeed-ext run``, with scripts and commands that never import the package."""

import os
import signal
import subprocess
import sys
import venv

import pytest

from deepspeed_ext.cli import main
from tests.support.ranks import free_port, launchable_ranks

pytestmark = pytest.mark.forked  # main() changes the environment, and may replace the process

needs_two_ranks = pytest.mark.skipif(launchable_ranks() < 2, reason="needs 2 GPUs")

SCRIPT = """
import os, pathlib, sys
import deepspeed, torch
import neighbour

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
model = torch.nn.Linear(2, 2)
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, **neighbour.BLOCK}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW, config=config)
trains = [name for name, param in model.named_parameters() if param.requires_grad]
pathlib.Path(os.environ["RANK"]).write_text(" ".join([__name__, *trains, *sys.argv[1:]]))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("BLOCK = {}")
    (tmp_path / "block.yaml").write_text("trainable: [bias]")
    return tmp_path


def start(*arguments):
    """Returns the id of a process that calls the command line, without the seconds that a new one spends importing."""
    if child := os.fork():
        return child
    status = 99
    try:
        status = main(["run", *map(str, arguments)])
    finally:
        sys.stderr.flush()
        os._exit(status)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def executable(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def address():
    return ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]


@needs_two_ranks
@pytest.mark.weekly(launcher="torchrun")  # the next test starts it too
@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_below_a_launcher(launcher, folder):
    (folder / "neighbour.py").write_text('BLOCK = {"deepspeed_ext": {"trainable": ["bias"]}}')
    if launcher == "torchrun":
        command = ["torchrun", *address(), "--nproc-per-node=2", "--no-python", "deepspeed-ext", "run", "train.py"]
    else:
        command = ["deepspeed", *address(), "--num_gpus=2", "--module", "deepspeed_ext.cli", "run", "-m", "train"]
    subprocess.run([*command, "--help", "-m", "x"], check=True, timeout=400)
    for rank in range(2):
        local_rank = [f"--local_rank={rank}"] * (launcher == "deepspeed")
        assert (folder / str(rank)).read_text().split() == ["__main__", "bias", *local_rank, "--help", "-m", "x"]


@needs_two_ranks
def test_above_a_launcher_that_moves_and_overwrites_the_python_path(folder):
    (folder / "work").mkdir()
    torchrun = f"torchrun {' '.join(address())} --nproc-per-node=2 ../train.py"
    executable(folder / "job.sh", f'#!/bin/sh\ncd work\nPYTHONPATH=. exec {torchrun} "$@"')
    assert status_of(start("--block", "block.yaml", "job.sh", "--block", "theirs")) == 0
    for rank in "01":
        assert (folder / "work" / rank).read_text().split() == ["__main__", "bias", "--block", "theirs"]


def test_a_process_gets_the_package_with_deepspeed_and_not_before(folder, monkeypatch):
    executable(folder / "site/sitecustomize.py", "ran = True")
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"))
    code = """
import importlib.util, sys
import sitecustomize
assert sitecustomize.ran and not any("bootstrap" in folder for folder in sys.path)
assert importlib.util.find_spec("deepspeed") and not {"torch", "deepspeed_ext"} & set(sys.modules)
import deepspeed
config = {"train_batch_size": 1, "zero_optimization": {"stage": 3, "deepspeed_ext": {"on_freeze": "keep"}}}
assert deepspeed.DeepSpeedConfig(config).zero_config.deepspeed_ext.on_freeze == "keep"
"""
    assert status_of(start("sh", "-c", 'python -c "$0"', code)) == 0


def test_a_python_without_the_package_fails_only_if_it_would_ignore_a_block(folder, monkeypatch, capfd):
    venv.create("other", symlinks=True)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    executable(folder / "deepspeed/__init__.py", "from . import runtime")
    (folder / "deepspeed/runtime.py").touch()
    assert status_of(start("other/bin/python", "-c", "import deepspeed")) == 0
    assert status_of(start("--block", "block.yaml", "other/bin/python", "-c", "pass")) == 0
    assert status_of(start("--block", "block.yaml", "other/bin/python", "-c", "import deepspeed")) == 1
    assert "other/bin/python cannot import deepspeed_ext" in capfd.readouterr().err


def test_signals_and_the_exit_status_pass_through(folder):
    assert status_of(start("sh", "-c", "exit 7")) == 7
    assert status_of(start("sh", "-c", "kill -PIPE $$")) == -signal.SIGPIPE
    os.mkfifo("ready")
    child = start("sh", "-c", "trap 'exit 5' USR1; echo > ready; while :; do sleep 0.05; done")
    (folder / "ready").read_text()
    os.kill(child, signal.SIGUSR1)
    assert status_of(child) == 5


def test_a_folder_with_the_name_of_the_command_does_not_hide_it(folder, monkeypatch):
    (folder / "axolotl").mkdir()
    executable(folder / "bin/axolotl", "#!/bin/sh\nexit $#")
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    assert status_of(start("--", "axolotl", "train", "job.yml")) == 2


@pytest.mark.parametrize("name", ["fails.py", "fails"])
def test_a_script_runs_in_this_process(name, folder):
    executable(folder / name, "raise SystemExit(7)")
    with pytest.raises(SystemExit, match="7"):
        main(["run", name])
    assert sys.path[0] == str(folder)


def test_errors_come_before_the_command_starts(folder, capfd):
    (folder / "wrong.yaml").write_text("trainabel: [bias]")
    (folder / "job.sh").write_text("touch started")
    for arguments, message in [
        ([], "name a script"),
        (["absent.py"], "no script"),
        (["-m", "absent"], "no module"),
        (["job.sh"], "job.sh is not executable"),
        (["--block", "block.yaml", "python", "-m", "deepspeed.launcher.runner"], "use 'deepspeed'"),
        (["--block", "absent.json", "touch", "started"], "cannot read absent.json"),
        (["--block", "wrong.yaml", "touch", "started"], "did you mean 'trainable'"),
    ]:
        assert status_of(start(*arguments)) == 1
        assert message in capfd.readouterr().err
    assert not (folder / "started").exists()


def test_the_deepspeed_launcher_passes_both_variables_to_every_node(folder, monkeypatch):
    """In the place of ssh there is a script that writes down what it was asked to run."""
    executable(folder / "bin/pdsh", '#!/bin/sh\necho "$@" > asked')
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    (folder / "hosts").write_text("127.0.0.1 slots=1\nlocalhost slots=1")
    launcher = ["deepspeed", "--hostfile=hosts", "--no_ssh_check", *address(), "train.py"]
    assert status_of(start("--block", "block.yaml", *launcher)) == 0
    asked = (folder / "asked").read_text().replace('"', "").replace("'", "")
    assert f"export DEEPSPEED_EXT_BLOCK={folder}/block.yaml;" in asked and "/bootstrap" in asked


def test_accelerate_neither_trains_without_the_block_nor_leaves_it_for_the_next_job(folder, capfd):
    code = """
import os, torch
from accelerate import Accelerator
from accelerate.commands.launch import convert_dict_to_env_variables
print("for .deepspeed_env:", [line for line in convert_dict_to_env_variables(os.environ) if "DEEPSPEED_EXT" in line])
Accelerator(cpu=True).prepare(torch.optim.SGD(torch.nn.Linear(1, 1).parameters()))
"""
    assert status_of(start("--block", "block.yaml", sys.executable, "-c", code)) == 1
    out, error = capfd.readouterr()
    assert "for .deepspeed_env: []" in out and "about to train without DeepSpeed" in error


@pytest.mark.parametrize("python", [[], [sys.executable]], ids=["in this process", "in another"])
def test_a_loop_that_never_starts_deepspeed_does_not_train(python, folder, capfd):
    (folder / "loop.py").write_text("import torch\ntorch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()")
    assert status_of(start("--block", "block.yaml", *python, "loop.py")) == 1
    assert "SGD is about to train without DeepSpeed" in capfd.readouterr().err
