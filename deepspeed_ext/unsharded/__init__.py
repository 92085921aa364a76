"""A sharded model seen as a whole one: state dicts, resizing, and single tensors of optimizer state."""
