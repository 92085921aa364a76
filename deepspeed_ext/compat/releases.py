"""Which releases of DeepSpeed are supported, and which one is installed."""

from __future__ import annotations

import functools

from packaging.specifiers import SpecifierSet
from packaging.version import Version

SUPPORTED_DEEPSPEED = ">=0.18.9,<0.21"
SUPPORTED_TRANSFORMERS = ">=5.6,<6"


def is_supported() -> bool:
    import deepspeed

    return is_in_range(deepspeed.__version__, SUPPORTED_DEEPSPEED)


def is_before(release: str) -> bool:
    """Whether the installed DeepSpeed is older. A build from its main branch counts as the release that it names."""
    import deepspeed

    return is_in_range(deepspeed.__version__, f"<{release}")


@functools.cache
def is_in_range(version: str, versions: str) -> bool:
    return SpecifierSet(versions).contains(Version(version).base_version)
