"""What the bytes of a checkpoint mean. Nothing here opens a file."""
