"""The ``deepspeed_ext`` block, the files that hold it, and the DeepSpeed features that are refused."""
