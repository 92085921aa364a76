import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands.environment import Environment
from tests.commands.job import Job


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder]
    subprocess.run([*command, Path(__file__).parents[2]], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def new_environment(tmp_path_factory):
    """FRAMEWORK_ENVS names a folder in which the environments outlive the run, and are used again."""
    root = Path(os.environ.get("FRAMEWORK_ENVS") or tmp_path_factory.mktemp("environments"))
    return lambda name: Environment(root / name)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
