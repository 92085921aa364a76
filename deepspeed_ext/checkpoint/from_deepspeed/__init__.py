"""Presents a checkpoint of plain DeepSpeed as one of ours, so that one load serves both."""
