"""Reads a DeepSpeed config file as DeepSpeed would."""

from pathlib import Path
from typing import Any

import hjson

from ..errors import ConfigError
from ..messages import clip
from ..selection import yaml_file


def read_config(path: Path) -> dict[str, Any]:
    """Parses the file with the parser that DeepSpeed uses, which allows comments and trailing commas."""
    try:
        text = yaml_file.read_bytes(path).decode("utf-8-sig")
        config = hjson.loads(text, object_pairs_hook=yaml_file.without_duplicates)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} has an encoding that DeepSpeed cannot read ({error}); save it as UTF-8") from None
    except IndexError:  # hjson runs past the end
        raise ConfigError(f"cannot read {path} as JSON: it ends inside a comment or a string") from None
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        raise ConfigError(f"cannot read {path} as JSON: {clip(str(error))}") from None
    if not isinstance(config, dict) or not (config or "{" in text):  # hjson reads an empty file as an empty object
        raise ConfigError(f"{path} does not hold a JSON object")
    return config
