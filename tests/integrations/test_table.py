"""The patches are installed in either order of imports, and the tools for checkpoints do without DeepSpeed."""

import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from deepspeed_ext import compat
from deepspeed_ext.integrations import table
from tests.checkpoint import released_run


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("patch", table.PATCHES, ids=lambda patch: patch.replacement)
def test_each_row_is_installed_once_and_documented(patch):
    if patch.original == compat.ENGINE_FLUSH_COALESCED and compat.is_before("0.19.1"):
        pytest.skip("this DeepSpeed has nothing to wrap")
    if patch.original.startswith("diffusers."):
        pytest.importorskip("diffusers")
    table.install()
    wrapper = pkgutil.resolve_name(patch.original)
    assert wrapper._deepspeed_ext_wrapped and not hasattr(wrapper.__wrapped__, "_deepspeed_ext_wrapped")
    assert callable(table._replacement(patch.replacement))
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    name, file = re.split(r"[.:]", patch.original)[-1], patch.replacement.partition(":")[0]
    assert re.search(rf"^\| .*`[\w.]*{name}`.*\| `integrations/{file}\.py` \|", page, re.MULTILINE)


@pytest.mark.parametrize("imports", ["deepspeed, deepspeed_ext", "deepspeed_ext, deepspeed"])
def test_the_block_is_known_in_either_order_of_imports(imports):
    python(f"""
import {imports}
zero = {{"stage": 3, "deepspeed_ext": {{"on_freeze": "keep"}}}}
config = deepspeed.DeepSpeedConfig({{"train_batch_size": 1, "zero_optimization": zero}})
assert config.zero_config.deepspeed_ext.on_freeze == "keep"
""")


def test_the_tools_for_checkpoints_do_not_import_deepspeed(tmp_path):
    code = """
import sys
from deepspeed_ext.cli import main
run, out = sys.argv[1:]
for arguments in (["--help"], ["inspect", run], ["verify", run], ["export", run, out]):
    try:
        status = main(arguments)
    except SystemExit as exit:
        status = exit.code
    assert not status and "deepspeed" not in sys.modules, arguments
"""
    python(code, released_run.FIXTURE, tmp_path / "out")
    assert (tmp_path / "out" / "model.safetensors").exists()
