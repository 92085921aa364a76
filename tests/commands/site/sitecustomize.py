"""On the PYTHONPATH of every job, where it also shows that deepspeed-ext run leaves a sitecustomize working."""

import os

import wrapt

with open(os.path.join(os.environ["TEST_JOB"], "sitecustomize.log"), "a") as log:
    log.write(os.environ.get("RANK", "launcher") + "\n")


@wrapt.when_imported("deepspeed")
def skip_shared_memory(deepspeed):
    """That all-reduce takes minutes to compile, and spins while the launchers need the cores."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@wrapt.when_imported("accelerate.state")
def start_as_on_gpus(state):
    """Only on GPUs does Accelerate join the ranks unasked, and start DeepSpeed's communication before zero.Init."""

    def start(original, _instance, _args, kwargs):
        import deepspeed

        original(**kwargs | {"cpu": True})
        deepspeed.init_distributed(verbose=False)

    if "RANK" in os.environ and "TEST_START_AS_ON_GPUS" in os.environ:
        wrapt.wrap_function_wrapper(state, "PartialState.__init__", start)
