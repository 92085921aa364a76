"""On the PYTHONPATH of every job, where it also shows that deepspeed-ext run leaves a sitecustomize working."""

import os

import wrapt

with open(os.path.join(os.environ["TEST_JOB"], "sitecustomize.log"), "a") as log:
    log.write(os.environ.get("RANK", "launcher") + "\n")


@wrapt.when_imported("deepspeed")
def skip_shared_memory(deepspeed):
    """That all-reduce takes minutes to compile, and spins while the launchers need the cores."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
