"""``deepspeed-ext selftest`` passes on a sound package, and names the check that a fault breaks."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch.distributed as dist

from deepspeed_ext import ops
from deepspeed_ext.backends.sharded.gathering.copies import Copies
from deepspeed_ext.cli import main
from deepspeed_ext.selftest.checks import all_checks
from deepspeed_ext.selftest.pair import Mismatch
from deepspeed_ext.selftest.settings import Settings
from deepspeed_ext.state.cohort_store import CohortStore
from tests.support import ranks
from tests.support.engines import FP16, OFFLOAD_OPTIMIZER
from tests.support.ranks import launchable_ranks

AUTO = {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}
TRAINERS = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "initial_scale_power": 16},
    "optimizer": {"type": "AdamW", "params": AUTO},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
    "train_batch_size": "auto",
    "gradient_clipping": 0.1,
    "wandb": {"enabled": True},
}
COLUMNS = {"schedule": {"type": "columns", "fraction": 0.2}}


def run_check(name, folder, block=(), zero=(), **top):
    settings = Settings(
        {**top, "zero_optimization": {"stage": ranks.stage, "deepspeed_ext": dict(block), **dict(zero)}}
    )
    return next(check for check in all_checks(settings, folder) if check.name == name).run()


@pytest.mark.ranks(2)
@pytest.mark.stages(2)
def test_it_takes_a_trainers_config_with_offload(tmp_path):
    block = {"on_freeze": "offload", "thaw_warmup_steps": 3, "lr_scale": {"vision_tower": 0.1}}
    assert "resumed run is the same" in run_check("save and resume", tmp_path, block, OFFLOAD_OPTIMIZER, **TRAINERS)
    assert not any(tmp_path.iterdir()) or dist.get_rank()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("block", "top", "outcome"),
    [
        (COLUMNS, FP16, "6 steps equal"),
        ({"schedule": {"type": "BAdam"}}, {"optimizer": {"type": "SGD", "params": {}}}, "6 steps equal"),
        ({"trainable": ["vision_tower"]}, {}, "skipped"),
        ({"schedule": {"type": "experts"}}, {}, "skipped"),
    ],
    ids=["columns", "another optimizer", "other names", "experts"],
)
def test_the_users_selection_is_tried_if_the_tiny_model_has_its_parts(block, top, outcome, tmp_path):
    assert run_check("your selection", tmp_path, block, zero_allow_untested_optimizer=True, **top).startswith(outcome)


def forgetting_state(restore):
    def faulty(store, new, parts):
        restore(store, new, parts)
        list(store.cohorts)[-1].forget_state()

    return faulty


def spoiling_kept_copies(finish):
    """As a race between streams might."""

    def faulty(copies, params):
        finish(copies, params)
        for param in copies.to_keep.intersection(params):
            param.data[-1] = 0

    return faulty


FAULTS = {
    "a kernel writes nothing": ("columns", "the gradient of", ops, "scatter", lambda _: lambda *_: None),
    "a kept weight is spoilt": ("kept weights", "the output", Copies, "_finish", spoiling_kept_copies),
    "a load loses moments": ("save and resume", "the update of", CohortStore, "restore", forgetting_state),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_check(fault, tmp_path):
    name, message, owner, function, spoil = FAULTS[fault]
    with mock.patch.object(owner, function, spoil(getattr(owner, function))), pytest.raises(Mismatch, match=message):
        run_check(name, tmp_path)


@pytest.mark.weekly  # tests/install/run starts two ranks without a launcher
@pytest.mark.skipif(launchable_ranks() < 2, reason="needs 2 GPUs")
@pytest.mark.parametrize("ranks", [1, 2], ids=["alone", "under torchrun"])
def test_the_command_prints_a_line_for_each_check(ranks, tmp_path):
    (block := tmp_path / "block.yaml").write_text("schedule: {type: columns, fraction: 0.2}")
    command = ["-m", "deepspeed_ext.cli", "selftest", "--block", block, "--folder", tmp_path / "saves"]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    words = [*command, "--ranks=1"] if ranks == 1 else [*launcher, *command]
    result = subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=400)
    lines = [line for line in result.stdout.splitlines() if not line.startswith("[")]
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line[:2] for line in lines] == ["ok"] * 10 + ["Al"] and f" {ranks} on " in lines[0]
    assert not any((tmp_path / "saves").iterdir())


HANGING = """
import os, sys, time
from deepspeed_ext.cli import main
from deepspeed_ext.selftest import checks, runner

def hang():
    time.sleep(600 if os.environ["RANK"] == "1" else 0)
    return ""

runner.all_checks = lambda *_: [checks.NamedCheck("rows", hang)]
if __name__ == "__main__":
    sys.exit(main(["selftest", "--ranks", "2", "--timeout", "5"]))
"""


def test_a_hang_is_named_and_ends_all_ranks(tmp_path):
    (script := tmp_path / "hanging.py").write_text(HANGING)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    lines = [line.split(maxsplit=2) for line in result.stdout.splitlines() if line.startswith(("ok", "FAILED"))]
    assert result.returncode == 1
    assert [line[:2] for line in lines[:2]] == [["ok", "ranks"], ["FAILED", "rows"]] and "it hangs" in lines[1][2]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimization": {"stage": 3, "deepspeed_ext": {"keep_gatherd": 1}}}, "keep_gathered"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "quantized all-gathers"),
        ({"zero_optimization": 3}, "zero_optimization"),
        ({"fp16": True}, "DeepSpeed refuses the config"),
    ],
)
def test_a_bad_config_is_refused_before_any_rank_starts(config, message, tmp_path, capsys):
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    assert main(["selftest", "--config", str(path)]) == 1
    assert message in capsys.readouterr().err
