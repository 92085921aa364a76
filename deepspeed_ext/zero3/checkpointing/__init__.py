"""The engine's side of checkpoints."""

from typing import Any, NoReturn

from ...errors import UnsupportedError


class Checkpointer:
    """Stock's format matches state by position, which a changing trainable set would silently corrupt."""

    def __init__(self, engine: Any, zero: Any, switcher: Any) -> None:
        pass

    def save(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError("save_checkpoint is not available with deepspeed_ext; use save_16bit_model")

    def load(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError("load_checkpoint is not available with deepspeed_ext")
