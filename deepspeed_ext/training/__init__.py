"""Puts the objects of one engine together, and connects them to the script's training loop."""
