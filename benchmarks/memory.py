"""Measures memory as the process sees it, independently of the package's own accounting."""

import gc

import torch


def live_tensor_bytes() -> int:
    """The bytes of every storage that a Python tensor, or its gradient, keeps alive. A view counts as its storage."""
    gc.collect()
    storages = {}
    for candidate in gc.get_objects():
        if issubclass(type(candidate), torch.Tensor) and not candidate.is_meta:
            for tensor in (candidate, candidate.grad if candidate.is_leaf else None):
                if tensor is not None:
                    storage = tensor.untyped_storage()
                    storages[storage.device, storage.data_ptr()] = storage.nbytes()
    return sum(storages.values())
