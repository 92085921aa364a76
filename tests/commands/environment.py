"""A virtual environment with the package's wheel and a framework, installed as a user would."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

TORCH = os.environ.get("TORCH", "torch==2.13.0")
_TIME_LIMIT = 1500
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self._variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "TORCH_EXTENSIONS_DIR": str(folder / "torch_extensions"),
        }
        if not folder.exists():
            subprocess.run([os.environ.get("PYTHON_OF_FRAMEWORKS", sys.executable), "-m", "venv", folder], check=True)
            self.pip("install", "--upgrade", "pip")

    def pip(self, *arguments):
        return self.run("python", "-m", "pip", *arguments, cwd=self.folder)

    def install(self, wheel, *requirements):
        """One call of the resolver for all of them, with nothing overridden."""
        self.pip("uninstall", "--yes", "deepspeed-ext")
        self.pip("install", "--no-compile", wheel, *requirements)
        complaints = self.run("python", "-m", "pip", "check", cwd=self.folder, check=False)
        assert "deepspeed-ext" not in complaints.replace("_", "-"), complaints
        report = self.run("deepspeed-ext", "report", cwd=self.folder)
        print(self.pip("list", "--format=freeze").replace("\n", " "), report)
        return report

    def job(self, folder, *command, check=True, **variables):
        """Runs a command that starts ranks. They use the CPU, and reach no network."""
        on_cpu = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HOME": str(folder / "cache")}
        site = {"PYTHONPATH": str(Path(__file__).with_name("site")), "TEST_JOB": str(folder)}
        output = self.run(*command, cwd=folder, check=check, variables=_OFFLINE | on_cpu | site | variables)
        assert {"0", "1"} <= set((folder / "sitecustomize.log").read_text().split())
        return output

    def run(self, *command, cwd, check=True, variables=None):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        env = self._variables | (variables or {})
        with subprocess.Popen(list(map(str, command)), cwd=cwd, env=env, **options) as process:
            try:
                output, _ = process.communicate(timeout=_TIME_LIMIT)
            except BaseException:
                os.killpg(process.pid, signal.SIGTERM)
                raise
        if check and process.returncode:
            pytest.fail(f"{command} ended with status {process.returncode}:\n{output[-20000:]}", pytrace=False)
        return output
