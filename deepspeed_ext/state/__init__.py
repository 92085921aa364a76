"""Gradients, master weights and optimizer state of what trains, on one rank.

This folder communicates only to make tensors whole for an optimizer that needs them so. It calls the ``confirm`` that
it is given, which is a vote of all ranks, before that and before it gives up old state for new.

Note [Vocabulary]
    shard   This rank's stretch of one flattened parameter. A switch never moves it.
    table   Where a part lies in a shard: *runs* of adjacent elements for rows, and one period for columns. A whole
            tensor is one run, and padding belongs to no table.
    slot    The memory that holds this rank's share of one trainable tensor's reduced gradient.
    piece   The elements of one shard that belong to a cohort, packed into the cohort's master weights.
    cohort  Pieces that became trainable together, in one param group. They share one flat master, its optimizer state
            and one step count, which keeps Adam's bias correction right. Every rank has the same cohorts, though a
            cohort may have no elements on some ranks.
"""
