"""A DeepSpeed config file, read and judged as DeepSpeed would, for a command that builds no engine."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import hjson

from deepspeed_ext.errors import ConfigError
from deepspeed_ext.messages import clip, quote

_MAX_BYTES = 16 << 20


def read_config(path: Path) -> dict[str, Any]:
    """With the parser that DeepSpeed uses, which allows comments and trailing commas."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ConfigError(f"{path} is larger than {_MAX_BYTES >> 20} MiB, too large for a config")
        config = hjson.loads(content.decode("utf-8-sig"), object_pairs_hook=_without_duplicates)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} has an encoding that DeepSpeed cannot read ({error}); save it as UTF-8") from None
    except IndexError:  # hjson runs past the end
        raise ConfigError(f"cannot read {path} as JSON: it ends inside a comment or a string") from None
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        raise ConfigError(f"cannot read {path} as JSON: {clip(str(error))}") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    _check_stock_keys(config)
    return config


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has the key {quote(key)} twice")
    return dict(pairs)


def _check_stock_keys(config: dict[str, Any]) -> None:
    """Those that a forecast computes with. DeepSpeed's own checks need every "auto" filled in."""

    def setting(section: str, key: str, default: Any) -> Any:
        return config[section].get(key, default) if isinstance(config.get(section), dict) else default

    if (stage := setting("zero_optimization", "stage", 3)) != 3:
        raise ConfigError(f"zero_optimization.stage must be the number 3, not {quote(stage)}")
    for section in ("bf16", "bfloat16", "fp16"):
        if (enabled := setting(section, "enabled", False)) not in (True, False, "auto"):
            raise ConfigError(f"{section}.enabled is true, false or 'auto', not {quote(enabled)}")
    if not isinstance(kind := setting("optimizer", "type", ""), str) or len(kind) > 100:
        raise ConfigError(f"optimizer.type is the name of an optimizer, not {quote(kind)}")
    size = setting("zero_optimization", "sub_group_size", 0)
    if isinstance(size, int | float) and not 0 <= size < 2**63:
        raise ConfigError(f"zero_optimization.sub_group_size is a number of elements, not {quote(size)}")
    names = setting("data_types", "keep_in_fp32_modules", "auto")
    if names != "auto" and not (isinstance(names, list) and all(map(_is_name_pattern, names))):
        raise ConfigError(f"data_types.keep_in_fp32_modules is 'auto' or a list of name patterns, not {quote(names)}")


def _is_name_pattern(name: object) -> bool:
    try:
        return isinstance(name, str) and bool(re.compile(name.replace("*", ".*")))
    except (re.error, ValueError, OverflowError, RecursionError):
        return False
