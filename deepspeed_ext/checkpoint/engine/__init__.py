"""Moves a running engine's state to and from a checkpoint."""
