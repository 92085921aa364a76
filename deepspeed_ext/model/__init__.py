"""The model as the package knows it: its tensors, their param groups and flags, and the marks left on it."""
