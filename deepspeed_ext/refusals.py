"""What is refused at start-up, by name and with what to do instead."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import deepspeed
import torch

from .compat import SUPPORTED_DEEPSPEED, Config, Engine, config_of, has_expert_parallel_layers, is_sharded, is_supported
from .errors import UnsupportedError


def check_version() -> None:
    if not is_supported():
        raise UnsupportedError(
            f"deepspeed_ext does not support DeepSpeed {deepspeed.__version__}; "
            f"run pip install 'deepspeed{SUPPORTED_DEEPSPEED}'"
        )


def check_engine(engine: Engine) -> None:
    """Call it before the engine changes the model."""
    features = [
        *_features(config_of(engine)),
        (engine.pipeline_parallelism, "pipeline parallelism", "pass a plain nn.Module"),
        (_model_parallel_size(engine.mpu) > 1, "model parallelism", "leave out mpu"),
    ]
    _refuse_if_used(features)


def check_config(config: Config) -> None:
    """The refusals that need no engine."""
    _refuse_if_used(_features(config))


def check_whole_weights(engine: Engine, optimizer: torch.optim.Optimizer, elementwise: bool) -> None:
    """For stages 0 to 2."""
    stage = int(config_of(engine).zero_config.stage)
    features = [
        (has_expert_parallel_layers(engine), "DeepSpeed's MoE layers", "use experts that every rank has"),
        (
            any(map(is_sharded, engine.module.parameters())),
            f"ZeRO stage {stage} for a model that ZeRO-3 has partitioned",
            "set the stage to 3, or build the model outside zero.Init",
        ),
        (
            stage == 0 and not elementwise,
            f"{type(optimizer).__name__} at stage 0, where it expects whole tensors and would get flat shards",
            "set its attribute elementwise_update to True if it updates each element on its own, or accept shards by "
            "using stage 1",
        ),
    ]
    _refuse_if_used(features)


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    for cls in type(optimizer).__mro__:
        if cls.__module__.partition(".")[0] == "badam":
            _refuse([(f"badam.{cls.__name__}", "pass a plain AdamW, and use the schedule of type 'badam'")])
        if "muon" in cls.__name__.lower():
            _refuse([("Muon", "use AdamW")])


def _refuse_if_used(features: Iterable[tuple[object, str, str]]) -> None:
    _refuse([(feature, instead) for used, feature, instead in features if used])


def _refuse(found: list[tuple[str, str]]) -> None:
    if found:
        raise UnsupportedError("; ".join(f"deepspeed_ext does not support {what}: {fix}" for what, fix in found))


def _features(config: Config) -> Iterator[tuple[object, str, str]]:
    zero = config.zero_config
    optimizer = zero.offload_optimizer
    yield optimizer and optimizer.device == "nvme", "NVMe offload", "set offload_optimizer.device to 'cpu'"
    if zero.stage == 3:
        yield from _features_of_stage3(zero)
    yield zero.zenflow is not None, "ZenFlow", "remove zenflow and use plain CPU offload"
    yield zero.reflow is not None, "Reflow", "remove reflow and use plain CPU offload"
    yield config.optimizer_name == "muon", "Muon", "use AdamW"
    yield config.compile_config.deepcompile, "DeepCompile", "remove compile.deepcompile"
    yield config.quantization_config.subchannel.enabled, "subchannel quantization", "remove quantization.subchannel"
    yield config.tensor_parallel_config.autotp_size > 1, "AutoTP", "remove tensor_parallel.autotp_size"
    yield config.expert_parallel_config.enabled, "AutoEP", "remove expert_parallel; ZeRO-3 shards experts as well"
    yield config.hybrid_engine.enabled, "the hybrid engine", "remove hybrid_engine and call generate on the model"
    yield zero.elastic_checkpoint, "elastic_checkpoint", "remove it; checkpoints load at any world size anyway"
    yield config.load_universal_checkpoint, "universal checkpoints", "remove checkpoint.load_universal"
    yield (
        config.torch_autocast_enabled and config.torch_autocast_dtype == torch.float16,
        "torch_autocast in float16",
        "use bfloat16, or the fp16 block",
    )


def _features_of_stage3(zero: Any) -> Iterator[tuple[object, str, str]]:
    """At the other stages DeepSpeed ignores these keys."""
    optimizer, weights = zero.offload_optimizer, zero.offload_param
    offloads = optimizer is not None and optimizer.device != "none"
    yield weights and weights.device == "nvme", "NVMe offload", "set offload_param.device to 'cpu'"
    yield offloads and optimizer.ratio < 1, "an optimizer offload ratio below 1", "set offload_optimizer.ratio to 1"
    yield optimizer and optimizer.super_offload, "SuperOffload", "remove offload_optimizer.super_offload"
    yield (
        zero.zero_quantized_nontrainable_weights,
        "quantized frozen weights",
        "remove zero_quantized_nontrainable_weights",
    )
    yield zero.zero_quantized_weights, "quantized all-gathers", "remove zero_quantized_weights"
    yield zero.zero_quantized_gradients, "quantized gradients", "remove zero_quantized_gradients"


def _model_parallel_size(mpu: Any) -> int:
    # Ulysses passes its sequence-parallel groups as an mpu, but there every rank has the same parameters.
    if mpu is None or hasattr(mpu, "initialize_sequence_parallel"):
        return 1
    return torch.distributed.get_world_size(mpu.get_model_parallel_group())
