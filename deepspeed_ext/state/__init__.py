"""Gradients, master weights and optimizer state of what trains, on one rank. Nothing here communicates.

Note [Vocabulary]
    shard   This rank's flat part of one parameter. It never moves, so a switch sends no parameter data.
    run     An (offset, length) stretch of a shard. A whole tensor is one run, and padding belongs to no run.
    slot    The memory that holds this rank's part of one trainable tensor's reduced gradient.
    piece   Some rows of one shard, packed into a cohort's master weights.
    cohort  Pieces that became trainable together, in one param group. They share one flat master, its moments and one
            step count, which keeps Adam's bias correction right. Every rank has the same cohorts, though a cohort may
            have no elements on some ranks.
"""
