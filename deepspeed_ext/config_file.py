"""Reads the files that the user names: a DeepSpeed config as DeepSpeed would, and a block in YAML."""

from collections import Counter
from pathlib import Path
from typing import Any

import hjson
import yaml

from .errors import ConfigError
from .messages import clip, quote

_MAX_BYTES = 16 << 20


def read_config(path: Path) -> dict[str, Any]:
    """Parses the file with the parser that DeepSpeed uses, which allows comments and trailing commas."""
    try:
        text = _read(path).decode("utf-8-sig")
        config = hjson.loads(text, object_pairs_hook=_without_duplicates)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} has an encoding that DeepSpeed cannot read ({error}); save it as UTF-8") from None
    except IndexError:  # hjson runs past the end
        raise ConfigError(f"cannot read {path} as JSON: it ends inside a comment or a string") from None
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        raise ConfigError(f"cannot read {path} as JSON: {clip(str(error))}") from None
    if not isinstance(config, dict) or not (config or "{" in text):  # hjson reads an empty file as an empty object
        raise ConfigError(f"{path} does not hold a JSON object")
    return config


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(_read(path), _Loader)  # given bytes, the parser honours a byte order mark
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"cannot read {path} as text ({error.reason}); save it as UTF-8") from None
    except (OSError, ValueError, OverflowError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {path} as YAML: {clip(' '.join(str(error).split()))}") from None


class _Loader(yaml.SafeLoader):
    """PyYAML would keep the last of two equal keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_duplicates([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ConfigError(f"{path} is larger than {_MAX_BYTES >> 20} MiB, too large for a config")
    return content


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has the key {quote(key)} twice")
    return dict(pairs)
