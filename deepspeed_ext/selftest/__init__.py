"""``deepspeed-ext selftest``: trains a tiny model on the user's own devices, beside unsharded PyTorch."""
