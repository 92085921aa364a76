"""Shows that the tests can fail: ``python -m tests.mutations`` breaks one line at a time, in a copy of the tree."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Mutation(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str


MUTATIONS = {
    "a split cohort loses the optimizer's step count": Mutation(
        "state/cohort.py", "value.clone() if torch.is_tensor(value) else value", "value * 0", "zero3/test_parity.py"
    ),
    "a split cohort loses our step count": Mutation(
        "state/cohort.py", "source.steps\n        if not self.", "0\n        if not self.", "api/test_trainable.py"
    ),
    "frozen rows are not masked": Mutation(
        "state/gradient_slots.py", "ops.mask(self.buffers[dtype], table)", "pass", "zero3/test_parity.py"
    ),
    "masters are not copied back": Mutation(
        "state/update.py", "cohort.write_weights()", "pass", "zero3/test_parity.py"
    ),
    "a switch keeps the trace": Mutation(
        "zero3/backend.py", "coordinator._invalidate_trace()", "pass", "zero3/test_costs.py"
    ),
    "the index of the trace outlives it": Mutation(
        "zero3/reuse_distance.py", "cache.clear()", "pass", "zero3/test_reuse_distance.py"
    ),
    "a changed shard counts as unchanged": Mutation(
        "checkpoint/writer.py", "for c in a.checksums)", "for c in [])", "save_load/test_links.py"
    ),
    "a file is linked unread": Mutation(
        "checkpoint/writer.py", "or content.is_in(path)", "or True", "save_load/test_links.py"
    ),
    "a modified file is still trusted": Mutation(
        "checkpoint/writer.py",
        "_stamp(path) == sound.get(content.name)",
        "content.name in sound",
        "save_load/test_links.py",
    ),
}


def pytest(tests, folder):
    command = [sys.executable, "-m", "pytest", "-q", "-x", tests]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def failing_test(mutation):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("benchmarks", "csrc", "deepspeed_ext", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        path = Path(folder, "deepspeed_ext", mutation.file)
        source = path.read_text()
        assert source.count(mutation.right) == 1, f"{mutation.file} has changed; update this mutation"
        path.write_text(source.replace(mutation.right, mutation.wrong))
        failed = re.search(r"^FAILED (.*?)(?: - .*)?$", pytest(f"tests/{mutation.tests}", folder).stdout, re.MULTILINE)
    if failed:
        assert pytest(failed[1], ROOT).returncode == 0, f"{failed[1]} fails without the mutation too"
    return failed and failed[1]


def main():
    survivors = 0
    for name in sys.argv[1:] or MUTATIONS:
        caught_by = failing_test(MUTATIONS[name])
        survivors += caught_by is None
        print(f"{name}: {caught_by or 'NOT CAUGHT'}", flush=True)
    return survivors


if __name__ == "__main__":
    sys.exit(main())
