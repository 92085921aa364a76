"""Shows that the tests can fail: ``python -m tests.mutations`` makes one fault at a time, in a copy of the tree."""

import ast
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parent.parent


class Mutation(NamedTuple):
    """A fault is found by its code, so files, comments and layout may change. ``...`` stands for any code."""

    right: str
    """A whole expression or simple statement, anywhere in the package."""
    wrong: str
    tests: str
    within: str = ""
    """The name of a function or class around it, for code that occurs more than once."""
    simulated: bool = False
    """The fault is a tensor on the wrong device: the test must fail on the simulated device, and pass on the CPU."""


class MutationError(Exception):
    """The mutation no longer fits the tree, or its run says nothing about whether the tests catch it."""


PARITY = "backends/test_parity.py"
COLUMNS = "backends/test_columns.py"
WHOLE = "state/test_whole_tensors.py"
ROUNDS = "backends/replicated/test_rounds.py"
STALENESS = "backends/sharded/gathering/test_staleness.py"
LINKS = "checkpoint/engine/test_links.py"
STORAGE = "checkpoint/engine/test_storage.py"

MUTATIONS = {
    "a split cohort loses the optimizer's step count": Mutation("value.clone()", "value * 0", PARITY, "take_over"),
    "a split cohort loses our step count": Mutation("source.steps", "0", "api/test_trainable.py", "take_over"),
    "frozen rows are not masked": Mutation("ops.mask(...)", "None", PARITY, "mask"),
    "masters are not copied back": Mutation("cohort.write_weights(...)", "None", PARITY, "update"),
    "a write to a shard goes unseen": Mutation("before == _hash(...)", "True", STALENESS),
    "a kept weight outlasts its update": Mutation("self.gatherer.before_update()", "None", PARITY, "drop_copies"),
    "a kept weight misses its trained columns": Mutation("update_copies()", "None", COLUMNS),
    "a write before the step hides in a kept weight": Mutation(
        "self._copies.in_place if self._budget else lasting", "() if self._budget else lasting", COLUMNS
    ),
    "an unknown optimizer gets flat shards": Mutation("return Placement.EVERY_RANK", "return Placement.BLOCKS", WHOLE),
    "an owner keeps its result": Mutation("exchange.scatter(...)", "None", WHOLE),
    "an owner's failure goes unheard": Mutation("whole[0].owner is not None", "False", WHOLE),
    "a method's edit reaches no other rank": Mutation(
        "self._backend.publish_weights(...)", "None", "state/test_optimizer_methods.py", "_editing"
    ),
    "a graph from before a switch delivers": Mutation("old.is_current = False", "pass", COLUMNS),
    "an edited remainder is left out": Mutation(
        "(recorded - present) % MODULUS == 0", "True", "checkpoint/engine/test_columns.py"
    ),
    "a layer stays until backward ends": Mutation(
        "other.began > call.ended >= 0", "False", "backends/sharded/gathering/test_layers.py"
    ),
    "a late gradient is not reduced": Mutation("any(late)", "False", ROUNDS),
    "a micro-batch overwrites the one before": Mutation("shard in self.written", "False", ROUNDS),
    "other ranks' rows are not gathered": Mutation("ops.scatter(...)", "None", ROUNDS, "WeightGather"),
    "a changed shard counts as unchanged": Mutation("entry.checksums == array.checksums", "True", LINKS),
    "a shard that has changed on the device keeps its checksums": Mutation("before == digest", "before", LINKS),
    "a file is linked unread": Mutation("checksum(...) != expected", "False", LINKS),
    "a modified file is still trusted": Mutation("stamp_of(path) == ...", "name in self._stamps", LINKS),
    "a cancelled save commits": Mutation("self._marker.read_bytes()", "None", STORAGE),
    "a name that NFS has missed stays missing": Mutation("path.absolute().parents", "()", STORAGE, "exists"),
    "rows of different rates are merged": Mutation("self.rates.scale(...)", "1", "state/test_rates.py", "_mergeable"),
    "a resume forgets a warm-up": Mutation("saved.warming_up", "False", "state/test_rates.py"),
    "a skipped step counts": Mutation("return updates", "return True", "switching/test_history.py"),
    "a resume draws its blocks again": Mutation("key not in drawn", "False", "schedules/test_importance.py"),
    "a renamed tensor counts as a new one": Mutation(
        "Catalog(...)", "fresh", "switching/test_model_changes.py", "reread"
    ),
    "each rank keeps its own flags of a vote": Mutation(
        "map(bool, flags)", "[getattr(vote, name) for name in _FLAGS]", STALENESS
    ),
    "an index tensor is left on the host": Mutation(
        "totals.to(buffer.device)", "totals", "state/test_rounding.py", "round", simulated=True
    ),
    "a host tensor goes into a collective": Mutation(
        "device=device", "device='cpu'", "api/test_trainable.py", "_ballot", simulated=True
    ),
    "a parked moment is not moved back": Mutation("array.to(...)", "array.cpu()", PARITY, "_move", simulated=True),
}


class Place(NamedTuple):
    path: Path
    node: ast.AST
    scopes: tuple[str, ...]


@functools.cache
def _places():
    """Every node of the package, by its type."""
    places = defaultdict(list)

    def visit(path, node, scopes):
        places[type(node)].append(Place(path, node, scopes))
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            scopes = (*scopes, node.name)
        for child in ast.iter_child_nodes(node):
            visit(path, child, scopes)

    for path in sorted((ROOT / "deepspeed_ext").rglob("*.py")):
        visit(path.relative_to(ROOT), ast.parse(path.read_bytes()), ())
    return places


def _parse(code):
    if re.match(r"\w+=[^=]", code):
        return ast.parse(f"call({code})", mode="eval").body.keywords[0]
    (statement,) = ast.parse(code).body
    return statement.value if isinstance(statement, ast.Expr) else statement


def find(mutation):
    wanted = _parse(mutation.right)
    pattern = re.compile(".*".join(map(re.escape, ast.unparse(wanted).split("..."))))
    found = [
        place
        for place in _places()[type(wanted)]
        if mutation.within in ("", *place.scopes) and pattern.fullmatch(ast.unparse(place.node))
    ]
    if len(found) != 1:
        where = "".join(f"\n{place.path}:{place.node.lineno} in {'.'.join(place.scopes)}" for place in found)
        scope = mutation.within or "the package"
        raise MutationError(f"{mutation.right!r} occurs {len(found)} times in {scope}, and must occur once{where}")
    return found[0]


def mutated_source(mutation):
    """The path of a file, and its text with the fault in it. Raises if anything that the mutation names is gone."""
    if not (ROOT / "tests" / mutation.tests).is_file():
        raise MutationError(f"tests/{mutation.tests} does not exist")
    path, node, _ = find(mutation)
    lines = (ROOT / path).read_bytes().splitlines(keepends=True)  # a node's columns count bytes
    before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
    return path, before.decode() + mutation.wrong + after.decode()


def first_failure(tests, folder, simulated):
    """The first of these tests that fails in this tree, or None if they pass."""
    command = [sys.executable, "-m", "pytest", "-qx", "--weekly", tests, *(["--simulated-device"] if simulated else [])]
    # The ranks must import this tree's package, and not one that is installed or on the caller's path.
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode == 0:
        return None
    if failed := re.search(r"^FAILED (.*?)(?: - .*)?$", result.stdout, re.MULTILINE):
        return failed[1]
    raise MutationError(f"pytest could not run {tests}:\n{result.stdout}{result.stderr}")


def failing_test(mutation):
    path, source = mutated_source(mutation)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("benchmarks", "csrc", "deepspeed_ext", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        Path(folder, path).write_text(source)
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
