"""Reads the files that a user names, within limits that keep the reading to a few seconds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from ..errors import ConfigError
from ..messages import clip, quote

if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader
else:
    from yaml import CSafeLoader as SafeLoader

MAX_FILE_BYTES = 2 << 20
MAX_VALUES = 250_000
MAX_DEPTH = 50


def read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB, too large for a config")
    return content


def refuse_duplicates(keys: Iterable[str]) -> None:
    """Parsers keep the last of two equal keys, and drop the other in silence."""
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"it has the key {quote(key)} twice")


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    refuse_duplicates(key for key, _ in pairs)
    return dict(pairs)


def read_yaml(path: Path, only: str | None = None) -> Any:
    """Returns the document, or with ``only`` the value of that top-level key, in which every scalar stays text.

    The rest of the document may then use any tag, as another tool's config does.
    """
    try:
        content = read_bytes(path)  # given bytes, the parser honours a byte order mark
        _check_size(yaml.parse(content, _Loader))
        if only is None:
            return yaml.load(content, _Loader)
        root = yaml.compose(content, _Loader)
        found = [value for key, value in root.value if key.value == only] if isinstance(root, yaml.MappingNode) else []
        refuse_duplicates([only] * len(found))
        return yaml.constructor.BaseConstructor().construct_document(found[0]) if found else None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{clip(str(path))} is not text in UTF-8, or in UTF-16 with a byte order mark ({error.reason} at position "
            f"{error.position}); save it as UTF-8"
        ) from None
    # PyYAML lets the errors of its conversions through, as for `!!bool maybe`.
    except (OSError, ValueError, LookupError, AttributeError, OverflowError, RecursionError, yaml.YAMLError) as error:
        cause = clip(" ".join(str(error).split()))
        # libyaml gives only a position, where a tab or a no-break space would be hard to see.
        if (mark := getattr(error, "problem_mark", None)) and (lines := content.splitlines()[mark.line :]):
            cause += f". That line is {quote(lines[0].decode(errors='replace'))}"
        raise ConfigError(f"cannot read {clip(str(path))} as YAML: {cause}") from None


def _check_size(events: Iterable[yaml.Event]) -> None:
    """Measures the document as if its aliases were written out, before any of it is built."""
    values = characters = 0
    anchored: dict[str | None, tuple[int, int]] = {}
    opened: list[tuple[str | None, int, int]] = []
    for event in events:
        size = (0, 0)
        if isinstance(event, yaml.ScalarEvent):
            size = anchored[event.anchor] = (1, len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in opened):
                raise ValueError(f"the alias {quote(event.anchor)} is inside the value that it stands for")
            size = anchored.get(event.anchor, size)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            size = (1, 0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            anchored[anchor] = (values - values_before, characters - characters_before)
        values, characters = values + size[0], characters + size[1]
        if values > MAX_VALUES or characters > MAX_FILE_BYTES:
            raise ValueError(
                f"with its aliases written out, it has more than {MAX_VALUES:,} values or {MAX_FILE_BYTES >> 20} MiB"
            )
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")


class _Loader(SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if isinstance(node, yaml.MappingNode):
            refuse_duplicates(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        # YAML 1.1 reads the rows 40:48 as a number in base 60, which would select row 2448.
        if isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":float")) and ":" in node.value:
            return node.value
        return super().construct_object(node, deep)
