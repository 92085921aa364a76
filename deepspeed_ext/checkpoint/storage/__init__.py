"""Writes, commits, reads and verifies the files of a checkpoint."""
