"""Changing the trainable set of a live engine, at any ZeRO stage. Every switch is plan, agree, apply."""
