"""What the multi-rank benchmarks share: launching, model shapes, timing and the JSON report."""

import argparse
import contextlib
import gc
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from multiprocessing.queues import Queue
from pathlib import Path
from typing import Any

import cpuinfo
import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

SHAPES = {
    "135M": {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "heads": (9, 3)},
    "1.1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "heads": (32, 8)},
}
VOCABULARY = 49152


def parse(name: str, parser: argparse.ArgumentParser, ranks: int = 2) -> argparse.Namespace:
    parser.add_argument("--ranks", type=int, default=ranks)
    parser.add_argument("--output", type=Path, default=Path("output/benchmarks") / f"{name}.json")
    return parser.parse_args()


def start(name: str, parser: argparse.ArgumentParser, ranks: int = 2) -> argparse.Namespace:
    """Parse the arguments. Outside a launcher, run the benchmark under torchrun and exit with its status."""
    args = parse(name, parser, ranks)
    if "RANK" not in os.environ:
        sys.exit(launch(name, args.ranks, sys.argv[1:]))
    join()
    return args


def launch(name: str, ranks: int, options: list[str], link: str | None = None, **environment: str) -> int:
    """With a ``link`` such as "1gbit", the ranks get a network namespace whose loopback is that slow. It needs root."""
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    command = [sys.executable, "-m", *launcher, "-m", f"benchmarks.{name}", *options]
    if link:
        limit = f"ip link set lo up && tc qdisc add dev lo root tbf rate {link} burst 1mb latency 50ms"
        command = ["unshare", "--net", "sh", "-c", f'{limit} && exec "$@"', "sh", *command]
        # On GPUs the ranks would otherwise go round the network.
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        environment |= {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
    return subprocess.call(command, env={"OMP_NUM_THREADS": "1", **os.environ, "PATH": path, **environment})


def measure_apart(name: str, ranks: int, options: list[str], link: str | None = None) -> dict[str, Any]:
    """Runs one measurement of a benchmark in new processes, and returns its results."""
    # With this threshold glibc returns large blocks at once, so that the resident size follows what is alive.
    environment = {"MALLOC_MMAP_THRESHOLD_": "65536"} if "--measure=memory" in options else {}
    with tempfile.TemporaryDirectory() as folder:
        if status := launch(name, ranks, [*options, f"--output={folder}/one"], link, **environment):
            raise SystemExit(status)
        return json.loads(Path(folder, "one").read_text())


def join() -> None:
    warnings.simplefilter("ignore", FutureWarning)  # torch's, about the collectives that DeepSpeed calls
    # A thread of gloo that wakes up would preempt the one whose lock it needs, and spin for up to 5 ms.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.init_distributed(verbose=False)


def join_alone(devices: "Queue[int]") -> None:
    """Make this process a job of one rank, with one thread, on the next of these devices."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK=str(devices.get()), PATH=path)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.set_num_threads(1)
    join()


def device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


def llama(shape: str, dtype: torch.dtype = torch.float32, layers: int | None = None, **more: Any) -> LlamaForCausalLM:
    """Builds SmolLM2-135M's shape, or a larger one. The weights are noise, which no timing here depends on."""
    sizes: dict[str, Any] = {"vocab_size": VOCABULARY, "tie_word_embeddings": True, **SHAPES[shape], **more}
    sizes["num_attention_heads"], sizes["num_key_value_heads"] = sizes.pop("heads")
    sizes["num_hidden_layers"] = layers or sizes["num_hidden_layers"]
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(use_cache=False, **sizes))
    model.to(dtype).to_empty(device="cpu").tie_weights()
    noise = torch.randn(sizes["hidden_size"] * 8, generator=torch.Generator().manual_seed(0)) * 0.02
    for param in model.parameters():
        width = param.shape[-1]
        param.data.copy_(noise[:width] if param.dim() > 1 else torch.ones(width))
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model


def only_layer(model: torch.nn.Module, index: int) -> torch.nn.Module:
    model.requires_grad_(False).get_submodule(f"model.layers.{index}").requires_grad_(True)
    return model


def config(block: dict[str, Any] | None, bf16: bool = False) -> dict[str, Any]:
    """Uses the bucket sizes that Trainer would choose for the 135M shape. ``block=None`` gives plain DeepSpeed."""
    zero = {"stage": 3, "reduce_bucket_size": 576**2, "stage3_prefetch_bucket_size": int(0.9 * 576**2)}
    zero["stage3_param_persistence_threshold"] = 5760
    return {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": bf16},
        "zero_optimization": zero if block is None else {**zero, "deepspeed_ext": block},
    }


def config_without_reuse(block: dict[str, Any] | None) -> dict[str, Any]:
    """A small model would otherwise stay gathered from forward to backward, which a large one cannot."""
    settings = config(block)
    settings["zero_optimization"] |= {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 10**7}
    return settings


def fsdp2(model: Any) -> Any:
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def adamw(model: torch.nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-5)


def initialize(model: torch.nn.Module, settings: dict[str, Any], optimizer: Any = None, scheduler: Any = None) -> Any:
    optimizer = optimizer or adamw(model)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=settings)[0]


def loss_of(model: Any, tokens: int = 32) -> torch.Tensor:
    ids = torch.randint(getattr(model, "module", model).config.vocab_size, (1, tokens), device=device())
    return model(input_ids=ids, labels=ids).loss


def train_step(engine: Any, tokens: int = 32) -> None:
    engine.backward(loss_of(engine, tokens))
    engine.step()


def bare_update(elements: int) -> Callable[[], object]:
    """Returns the floor of a ``step()``: AdamW on this rank's share of that many elements, and nothing else."""
    shard = torch.nn.Parameter(torch.randn(elements // dist.get_world_size(), device=device()))
    shard.grad = torch.randn_like(shard)
    optimizer = torch.optim.AdamW([shard], lr=1e-5)
    optimizer.step()
    return optimizer.step


class _ProductsInFp32(TorchDispatchMode):
    """Computes bf16 matrix products in fp32, and rounds the result once."""

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and args[0].dtype == torch.bfloat16:
            return operator(*(operand.float() for operand in args), **kwargs or {}).bfloat16()
        return operator(*args, **kwargs or {})


def fast_bf16() -> contextlib.AbstractContextManager:
    """Most CPUs are slow at bf16 products, so this sums in fp32 and rounds once, as GPUs do."""
    return _ProductsInFp32() if device().type == "cpu" else contextlib.nullcontext()


def timed(action: Callable[[], object]) -> float:
    """Returns the milliseconds that the action takes on the slowest rank."""
    get_accelerator().synchronize()
    dist.barrier()
    began = time.perf_counter()
    action()
    get_accelerator().synchronize()
    return across_ranks((time.perf_counter() - began) * 1e3, dist.ReduceOp.MAX)


def across_ranks(value: float, op: Any = dist.ReduceOp.SUM) -> float:
    total = torch.tensor(value, dtype=torch.float64, device=device())
    dist.all_reduce(total, op=op)
    return total.item()


def medians(samples: dict[str, list[float]]) -> dict[str, float]:
    return {name: round(statistics.median(values), 2) for name, values in samples.items()}


def forget_peak_memory() -> None:
    gc.collect()
    if device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def peak_megabytes() -> float:
    """Returns the peak memory of the largest rank: allocated on the GPU, or else resident in the process."""
    if device().type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return across_ranks(peak / 1e6, dist.ReduceOp.MAX)


def report(path: Path, results: dict[str, Any], quiet: bool = False) -> None:
    if dist.get_rank() == 0:
        processor = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
        setup = {
            "hardware": torch.cuda.get_device_name() if device().type == "cuda" else processor,
            "cores": os.cpu_count(),
            "ranks": dist.get_world_size(),
            "torch": torch.__version__,
            "deepspeed": deepspeed.__version__,
        }
        write(path, {"setup": setup, **results}, quiet)
    dist.barrier()  # gloo aborts a process that exits while its thread still lets go of the last collective's tensor
    dist.destroy_process_group()


def write(path: Path, results: dict[str, Any], quiet: bool = False) -> None:
    text = json.dumps(results, indent=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")
    if not quiet:
        print(text)
