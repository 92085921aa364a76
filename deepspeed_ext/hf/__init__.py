"""Load, resize and save a sharded transformers model as if it were unsharded.

Only this package imports transformers.
"""

from .load import from_pretrained
from .resize import resize_token_embeddings
from .save import save_pretrained

__all__ = ["from_pretrained", "resize_token_embeddings", "save_pretrained"]
