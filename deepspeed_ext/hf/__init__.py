"""Load, resize and save a sharded transformers model as if it were unsharded.

Only this package needs transformers 5.
"""

from ..config.refusals import check_transformers as _check_transformers

_check_transformers()  # or the imports below would fail in transformers' code

from .load import from_pretrained  # noqa: E402
from .resize import resize_token_embeddings  # noqa: E402
from .save import save_pretrained  # noqa: E402

__all__ = ["from_pretrained", "resize_token_embeddings", "save_pretrained"]
