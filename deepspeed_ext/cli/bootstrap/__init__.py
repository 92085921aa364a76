"""``deepspeed-ext run`` puts this folder on ``PYTHONPATH``, so its modules are imported by their bare names."""
