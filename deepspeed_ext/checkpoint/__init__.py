"""Reads checkpoints without an engine or a process group. docs/checkpoint-format.md specifies the files.

Note [Checkpoint vocabulary]
    array     A part of one tensor, flattened and packed, for one field: the weights, the master or a moment.
    stretch   A contiguous slice of an array. Each rank stores the slice that lies in its shard, so a load at another
              world size only has to read different slices.
    block     A fixed number of bytes of an array, with a checksum of its own, so that a stretch can be verified.
    index     One rank's list of files and arrays, and its values: state that is not laid out like a parameter.
    manifest  The metadata that all ranks share. It holds the checksum of each index, and replacing it commits a save.
    base      The weights that the run started from. A checkpoint may omit those and record fingerprints instead.
"""

from .export.state_dict import load_state_dict_from_zero_checkpoint, read_state_dict

__all__ = ["load_state_dict_from_zero_checkpoint", "read_state_dict"]
