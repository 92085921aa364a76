"""What is refused at start-up, by name and with what to do instead."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import deepspeed
import torch

from .. import compat
from ..compat import Config, Engine, config_of
from ..errors import UnsupportedError


def check_version() -> None:
    if not compat.is_supported():
        raise UnsupportedError(
            f"deepspeed_ext does not support DeepSpeed {deepspeed.__version__}; "
            f"run pip install 'deepspeed{compat.SUPPORTED_DEEPSPEED}'"
        )


def check_transformers() -> None:
    import transformers

    if not compat.is_in_range(transformers.__version__, compat.SUPPORTED_TRANSFORMERS):
        wanted = f"transformers{compat.SUPPORTED_TRANSFORMERS}"
        raise UnsupportedError(
            f"deepspeed_ext.hf needs {wanted}, and this is {transformers.__version__}. The rest of the package works "
            "without it"
        )


def check_engine(engine: Engine) -> None:
    """Call it before the engine changes the model."""
    features = [
        *_features(config_of(engine)),
        (compat.is_pipeline(engine), "pipeline parallelism", "pass a plain nn.Module"),
        (_model_parallel_size(engine.mpu) > 1, "model parallelism", "leave out mpu"),
        *_faults_of_older_releases(engine),
    ]
    _refuse_if_used(features)


def check_config(config: Config) -> None:
    """The refusals that need no engine."""
    _refuse_if_used(_features(config))


def check_whole_weights(engine: Engine) -> None:
    """The refusals that hold at stages 0 to 2."""
    stage = int(config_of(engine).zero_config.stage)
    features = [
        (compat.has_expert_parallel_layers(engine), "DeepSpeed's MoE layers", "use experts that every rank has"),
        (
            any(map(compat.is_sharded, engine.module.parameters())),
            f"ZeRO stage {stage} for a model that ZeRO-3 has partitioned",
            "set the stage to 3, or build the model outside zero.Init",
        ),
    ]
    _refuse_if_used(features)


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    for cls in type(optimizer).__mro__:
        if cls.__module__.partition(".")[0] == "badam":
            _refuse([(f"badam.{cls.__name__}", "pass a plain AdamW, and use the schedule of type 'badam'")])


def _refuse_if_used(features: Iterable[tuple[object, str, str]]) -> None:
    _refuse([(feature, instead) for used, feature, instead in features if used])


def _refuse(found: list[tuple[str, str]]) -> None:
    if found:
        raise UnsupportedError("; ".join(f"deepspeed_ext does not support {what}: {fix}" for what, fix in found))


def _features(config: Config) -> Iterator[tuple[object, str, str]]:
    zero, setting = config.zero_config, functools.partial(compat.optional_setting, config)
    optimizer = zero.offload_optimizer
    yield optimizer and optimizer.device == "nvme", "NVMe offload", "set offload_optimizer.device to 'cpu'"
    if zero.stage == 3:
        yield from _features_of_stage3(zero)
    yield zero.zenflow is not None, "ZenFlow", "remove zenflow and use plain CPU offload"
    yield setting("zero_config.reflow") is not None, "Reflow", "remove reflow and use plain CPU offload"
    yield config.compile_config.deepcompile, "DeepCompile", "remove compile.deepcompile"
    yield setting("quantization_config.subchannel.enabled"), "subchannel quantization", "remove quantization.subchannel"
    yield (
        setting("quantization_config.torchao.enabled"),
        "8-bit training by torchao",
        "remove its quantization settings",
    )
    yield config.tensor_parallel_config.autotp_size > 1, "AutoTP", "remove tensor_parallel.autotp_size"
    yield setting("expert_parallel_config.enabled"), "AutoEP", "remove expert_parallel; ZeRO-3 shards experts as well"
    yield config.hybrid_engine.enabled, "the hybrid engine", "remove hybrid_engine and call generate on the model"
    yield zero.elastic_checkpoint, "elastic_checkpoint", "remove it; checkpoints load at any world size anyway"
    yield config.load_universal_checkpoint, "universal checkpoints", "remove checkpoint.load_universal"
    yield (
        config.torch_autocast_enabled and config.torch_autocast_dtype == torch.float16,
        "torch_autocast in float16",
        "use bfloat16, or the fp16 block",
    )
    yield from _removed_features(config)


def _removed_features(config: Config) -> Iterator[tuple[object, str, str]]:
    """Only the older releases have these. DeepSpeed itself has dropped them since."""
    setting = functools.partial(compat.optional_setting, config)
    yield (setting("mics_shard_size") or 0) > 0, "MiCS", "remove mics_shard_size, or use zero_hpz_partition_size"
    yield config.optimizer_name in ("onebitadam", "onebitlamb", "zerooneadam"), "1-bit optimizers", "use AdamW"
    yield setting("amp_enabled"), "Apex AMP", "remove amp, and use the fp16 or bf16 block"
    yield compat.config_dict(config).get("compression_training"), "compression", "remove compression_training"
    for path, key in [
        ("pld_enabled", "progressive_layer_drop"),
        ("curriculum_enabled_legacy", "curriculum_learning"),
        ("sparse_gradients_enabled", "sparse_gradients"),
        ("elasticity_enabled", "elasticity"),
        ("nebula_config.enabled", "nebula"),
    ]:
        yield setting(path), f"the config's {key}", "remove it, as later releases of DeepSpeed have"


def _faults_of_older_releases(engine: Any) -> Iterator[tuple[object, str, str]]:
    """Settings with which DeepSpeed would give wrong numbers, and no error."""
    zero, release = config_of(engine).zero_config, f"DeepSpeed {deepspeed.__version__}"
    yield (
        not compat.reduces_over_whole_mesh(engine),
        f"sequence parallelism by mesh_param or sequence_parallel_size on {release}",
        "pass Ulysses' mpu instead, or upgrade to 0.20",
    )
    if zero.stage != 3:
        return
    yield (
        zero.use_all_reduce_for_fetch_params and not compat.fetches_by_all_reduce_correctly(),
        f"stage3_use_all_reduce_for_fetch_params on {release}",
        "remove it, or upgrade to 0.19.4",
    )
    if not zero.reduce_scatter and not compat.reduces_alike_in_every_bucket():
        yield (
            compat.sequence_parallel_size(engine) > 1 or engine.gradient_predivide_factor() != 1,
            f"reduce_scatter: false with sequence parallelism or a gradient_predivide_factor on {release}",
            "set reduce_scatter to true, or upgrade to 0.20",
        )


def _features_of_stage3(zero: Any) -> Iterator[tuple[object, str, str]]:
    """At the other stages DeepSpeed ignores these keys."""
    optimizer, weights = zero.offload_optimizer, zero.offload_param
    offloads = compat.is_offloaded(optimizer)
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
