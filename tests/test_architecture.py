"""docs/architecture.md describes the package as it is."""

import ast
import re
from collections import Counter
from pathlib import Path

import deepspeed_ext

PACKAGE = Path(deepspeed_ext.__file__).parent
ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text()


def classes(path):
    return [node.name for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef)]


def test_no_class_name_is_used_twice():
    names = Counter(name.lstrip("_") for path in PACKAGE.rglob("*.py") for name in classes(path))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_files_that_it_names_exist():
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", PAGE)
    assert paths and [path for path in paths if not ((PACKAGE / path).exists() or (ROOT / path).exists())] == []


def test_each_owner_is_in_its_file():
    section = PAGE.partition("## Who owns what")[2].partition("\n## ")[0]
    rows = re.findall(r"\| (?:The )?`(\w+)`[^|]*\| `([\w/.]+)` \|$", section, re.MULTILINE)
    assert len(rows) > 20 and [name for name, path in rows if name not in classes(PACKAGE / path)] == []
