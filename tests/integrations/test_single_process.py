"""One process with no launcher is a job of one rank, unless it is one of several."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import deepspeed
import pytest
import torch
from safetensors.torch import load_file

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint.storage.reader import Reader


@pytest.mark.parametrize("way", ["initialize", "trainer"])
def test_a_notebooks_cells_train_and_save_with_an_empty_environment(way, tmp_path):
    script = Path(__file__).with_name("notebook.py")
    environment = {"PYTHONPATH": str(Path(dsx.__file__).parents[1])}
    done = subprocess.run([sys.executable, script, way], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    manifest = Reader.open(tmp_path / "output/checkpoint-2").manifest
    assert manifest.world_size == 1 and {cohort.steps for cohort in manifest.cohorts} == {2}
    saved = dsx.checkpoint.read_state_dict(tmp_path / "output/checkpoint-2")
    torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), saved, atol=0, rtol=0)


@pytest.mark.parametrize(
    "variables",
    [
        {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"},
        {"PMI_SIZE": "4", "PMI_RANK": "0"},
        {"PMIX_RANK": "0"},
        {"SLURM_NTASKS": "2", "SLURM_PROCID": "0"},
        {"SLURM_PROCID": "1"},
        {"WORLD_SIZE": "2"},
        {"LOCAL_RANK": "1"},
    ],
    ids=" ".join,
)
def test_one_of_several_processes_never_becomes_a_job_of_its_own(variables):
    with mock.patch.dict(os.environ, variables, clear=True), mock.patch.dict(sys.modules, mpi4py=None):
        with pytest.raises(dsx.ConfigError, match=f"one of several .{next(iter(variables))}="):
            deepspeed.comm.comm.mpi_discovery()
        assert os.environ == variables
