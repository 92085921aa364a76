"""``deepspeed-ext run`` puts this folder on ``PYTHONPATH``, so every module in it can be imported by its bare name."""
