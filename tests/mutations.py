"""Shows that the tests can fail: ``python -m tests.mutations`` breaks one line at a time, in a copy of the tree."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parent.parent


class Mutation(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str
    simulated: bool = False
    """The fault is a tensor on the wrong device: the test must fail on the simulated device, and pass on the CPU."""

    @property
    def source_path(self):
        return ROOT / "deepspeed_ext" / self.file


class MutationError(Exception):
    """The mutation no longer fits the tree, or its run says nothing about whether the tests catch it."""


MUTATIONS = {
    "a split cohort loses the optimizer's step count": Mutation(
        "state/cohort.py", "value.clone() if torch.is_tensor(value) else value", "value * 0", "backends/test_parity.py"
    ),
    "a split cohort loses our step count": Mutation(
        "state/cohort.py",
        "source.steps, source.warming_up\n        if not self.",
        "0, source.warming_up\n        if not self.",
        "api/test_trainable.py",
    ),
    "frozen rows are not masked": Mutation(
        "state/gradient_slots.py", "ops.mask(self.buffers[dtype], table)", "pass", "backends/test_parity.py"
    ),
    "masters are not copied back": Mutation(
        "state/update.py", "cohort.write_weights(scratch=gradient)", "pass", "backends/test_parity.py"
    ),
    "a write to a shard goes unseen": Mutation(
        "state/checksums.py", " and before == _hash(tensor)", "", "backends/sharded/gathering/test_staleness.py"
    ),
    "a kept weight outlasts its update": Mutation(
        "backends/sharded/backend.py",
        "self.gatherer.forget(shard.param for shard in self._job.state.slots.by_shard)",
        "pass",
        "backends/test_parity.py",
    ),
    "a layer stays until backward ends": Mutation(
        "backends/sharded/gathering/hooks.py",
        "if other.began > call.ended >= 0",
        "if False",
        "backends/sharded/gathering/test_layers.py",
    ),
    "a late gradient is not reduced": Mutation(
        "backends/replicated/reduction.py", "if any(late):", "if False:", "backends/replicated/test_rounds.py"
    ),
    "a micro-batch overwrites the one before": Mutation(
        "state/gradient_slots.py", "shard in self.written\n", "False\n", "backends/replicated/test_rounds.py"
    ),
    "other ranks' rows are not gathered": Mutation(
        "backends/replicated/weight_gather.py",
        "ops.scatter(part, entry.table, flat_weights(entry.param))",
        "pass",
        "backends/replicated/test_rounds.py",
    ),
    "a changed shard counts as unchanged": Mutation(
        "checkpoint/storage/earlier.py", "entry.checksums == array.checksums", "True", "checkpoint/engine/test_links.py"
    ),
    "a shard that has changed on the device keeps its checksums": Mutation(
        "checkpoint/engine/unchanged.py", "before == digest", "before", "checkpoint/engine/test_links.py"
    ),
    "a file is linked unread": Mutation(
        "checkpoint/storage/earlier.py",
        "checksum(buffer[:length]) != expected",
        "False",
        "checkpoint/engine/test_links.py",
    ),
    "a modified file is still trusted": Mutation(
        "checkpoint/storage/earlier.py",
        "stamp_of(path) == self._stamps.get(name)",
        "name in self._stamps",
        "checkpoint/engine/test_links.py",
    ),
    "a cancelled save commits": Mutation(
        "checkpoint/storage/commit.py", "self._marker.read_bytes()", "pass", "checkpoint/engine/test_storage.py"
    ),
    "a name that NFS has missed stays missing": Mutation(
        "checkpoint/storage/files.py", "reversed(path.absolute().parents)", "()", "checkpoint/engine/test_storage.py"
    ),
    "rows of different rates are merged": Mutation(
        "state/cohort_store.py", "self.rates.scale(cohort), cohort.warming_up, status", "status", "state/test_rates.py"
    ),
    "a resume forgets a warm-up": Mutation(
        "checkpoint/engine/optimizer_load.py", "saved.warming_up,", "False,", "state/test_rates.py"
    ),
    "a skipped step counts": Mutation("training/job.py", "if applied:", "if True:", "switching/test_history.py"),
    "a resume draws its blocks again": Mutation(
        "schedules/importance.py", "return key not in drawn, key", "return False, key", "schedules/test_importance.py"
    ),
    "an index tensor is left on the host": Mutation(
        "state/rounding.py",
        "shard.start + len(values), device=master.device)",
        "shard.start + len(values))",
        "state/test_rounding.py",
        simulated=True,
    ),
    "a host tensor goes into a collective": Mutation(
        "runtime/coordinator.py",
        "dtype=torch.int64, device=device)",
        "dtype=torch.int64)",
        "api/test_trainable.py",
        simulated=True,
    ),
    "a parked moment is not moved back": Mutation(
        "state/cohort.py", "value.to(device)", "value.cpu()", "backends/test_parity.py", simulated=True
    ),
}


def mutated_source(mutation):
    """The text of the mutation's file with the fault in it. Raises if anything that the mutation names is gone."""
    for path in (mutation.source_path, ROOT / "tests" / mutation.tests):
        if not path.is_file():
            raise MutationError(f"{path.relative_to(ROOT)} does not exist")
    source = mutation.source_path.read_text()
    if (count := source.count(mutation.right)) != 1:
        raise MutationError(f"{mutation.right!r} occurs {count} times in {mutation.file}, and must occur once")
    return source.replace(mutation.right, mutation.wrong)


def first_failure(tests, folder, simulated):
    """The first of these tests that fails in this tree, or None if they pass."""
    command = [sys.executable, "-m", "pytest", "-q", "-x", tests, *(["--simulated-device"] if simulated else [])]
    # The ranks must import this tree's package, and not one that is installed or on the caller's path.
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode == 0:
        return None
    if failed := re.search(r"^FAILED (.*?)(?: - .*)?$", result.stdout, re.MULTILINE):
        return failed[1]
    raise MutationError(f"pytest could not run {tests}:\n{result.stdout}{result.stderr}")


def failing_test(mutation):
    source = mutated_source(mutation)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("benchmarks", "csrc", "deepspeed_ext", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        Path(folder, "deepspeed_ext", mutation.file).write_text(source)
        failed = first_failure(f"tests/{mutation.tests}", folder, mutation.simulated)
        # With GPUs the plain ranks run on them, and fail too.
        if failed and mutation.simulated and not torch.cuda.is_available() and first_failure(failed, folder, False):
            raise MutationError(f"{failed} fails on the CPU too, so it does not show what the simulated device adds")
    if failed and first_failure(failed, ROOT, mutation.simulated):
        raise MutationError(f"{failed} fails without the mutation too")
    return failed


def main():
    problems = 0
    for name in sys.argv[1:] or MUTATIONS:
        try:
            caught_by = failing_test(MUTATIONS[name])
            verdict = caught_by or "NOT CAUGHT"
        except MutationError as error:
            caught_by, verdict = None, f"ERROR: {error}"
        problems += caught_by is None
        print(f"{name}: {verdict}", flush=True)
    return problems


if __name__ == "__main__":
    sys.exit(main())
