"""The errors of the kernels."""

from deepspeed_ext.errors import DeepSpeedExtError


class RunTableError(DeepSpeedExtError):
    """A run table is malformed, or does not fit the tensors that it is applied to."""


class OperandError(DeepSpeedExtError):
    """The tensors given to a kernel have the wrong layout, are on two devices, or overlap."""
