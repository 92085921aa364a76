"""The backend for ZeRO stages 0, 1 and 2, at which every rank holds whole weights.

DeepSpeed's optimizers for these stages move the trainable weights into flat buffers, and cut those by rank. A switch
would have to move them again. So none of that is used here: each tensor is cut as at stage 3, a shard is a view of the
weights, and the cohorts and checkpoints are the same at every stage.
"""
