"""Turns a checkpoint into whole tensors: a state dict, or a folder for ``from_pretrained``."""
