"""DeepSpeed's private names stay in one place, and those that it lists exist."""

import ast
import inspect
import re
from pathlib import Path

import deepspeed
import pytest

import deepspeed_ext as dsx
from deepspeed_ext import compat
from tests.support.engines import FP16, initialize, make_config
from tests.support.models import build

PACKAGE = Path(dsx.__file__).parent
MAY_NAME_THEM = {
    f"backends/{name}.py" for name in ("sharded/optimizer", "replicated/optimizer", "sharded/gathering/borrowing")
}
# torch and the standard library have attributes of the same names.
NOT_ONLY_DEEPSPEED = {"_exit", "_parameters", "_modules", "_version", "_forward_hooks", "_forward_pre_hooks"}
NOT_ONLY_DEEPSPEED |= {"_gradient_checkpointing_func"}  # transformers' own


def private_names():
    """Every attribute with a leading underscore that DeepSpeed's runtime assigns or defines."""
    sources = "".join(path.read_text() for path in (Path(deepspeed.__file__).parent / "runtime").rglob("*.py"))
    return {name for found in re.findall(r"\.(_[a-z]\w+) = |    def (_[a-z]\w+)", sources) for name in found if name}


def uses(source, private):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
            names = [node.attr]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            names = [node.value]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names]
        else:
            continue
        yield from (name for name in names if name in private or re.match(r"ds_|deepspeed\.runtime", name))


def test_only_compat_and_the_subclasses_name_what_is_private():
    private = private_names() - NOT_ONLY_DEEPSPEED
    found = {str(path.relative_to(PACKAGE)): set(uses(path.read_text(), private)) for path in PACKAGE.rglob("*.py")}
    assert {file for file, names in found.items() if names and not file.startswith("compat/")} == MAY_NAME_THEM, {
        k: v for k, v in found.items() if v
    }


def members(protocol):
    own = [cls for cls in protocol.__mro__ if cls.__module__.startswith(compat.__name__)]
    declared = {name for cls in own for name in (*inspect.get_annotations(cls), *vars(cls))}
    return {name for name in declared if not name.startswith(("__", "_abc_", "_is_"))}


@pytest.mark.ranks(1)
def test_the_protocols_list_what_is_there():
    engine = initialize(build(), make_config(**FP16))
    for protocol, instance in [
        (compat.EngineInternals, engine),
        (compat.Config, compat.config_of(engine)),
        (compat.Stage3Internals, engine.optimizer),
        (compat.LossScaler, engine.optimizer.loss_scaler),
        (compat.ZeroInit, deepspeed.zero.Init(config_dict_or_path=make_config())),
    ]:
        assert members(protocol)
        missing = {name for name in members(protocol) if not hasattr(instance, name)}
        assert missing <= {"random_ltd_scheduler"}, protocol  # which exists only if the feature is on
