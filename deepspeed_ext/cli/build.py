"""Compile the kernels afresh into the cache.

No GPU is needed. Set TORCH_CUDA_ARCH_LIST, here and in the job, to build for GPUs that are not visible.
"""

import argparse
import sys

from deepspeed_ext.ops import cache, toolchain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=toolchain.DEVICE_TYPES,
        help="build for this device type only (default: cpu, and cuda if torch was built with it)",
    )


def run(args: argparse.Namespace) -> int:
    status = 0
    for device_type in [args.device] if args.device else toolchain.default_device_types():
        try:
            print(f"{device_type}: built {cache.build(device_type, force=True)}")
        except (toolchain.BuildError, OSError) as error:
            print(f"{device_type}: {error}", file=sys.stderr)
            status = 1
    return status
