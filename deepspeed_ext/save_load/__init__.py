"""Moves an engine to and from a checkpoint. The files themselves are the job of ``deepspeed_ext.checkpoint``."""
