"""Quoting input in a message, which must neither fail nor fill the screen, whatever the input is."""

from __future__ import annotations

import reprlib

_REPR = reprlib.Repr()
_REPR.maxlevel = 2


def clip(text: str, limit: int = 500) -> str:
    """Both ends are kept: a cause often follows the value that it quotes."""
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-(limit // 2) :]}"


def quote(value: object) -> str:
    if isinstance(value, str):
        return repr(clip(value, 120))
    try:
        return clip(_REPR.repr(value), 120)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return f"a huge {type(value).__name__}"
