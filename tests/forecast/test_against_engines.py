"""The forecast's figures are those of real engines."""

import dataclasses
import math
from unittest import mock

import pytest
import torch
import transformers
from torch.optim import AdamW

import deepspeed_ext as dsx
from benchmarks.traffic import Traffic
from deepspeed_ext.checkpoint.storage.reader import Reader
from deepspeed_ext.forecast.checkpoints import checkpoint_cost
from deepspeed_ext.forecast.memory import Forecast
from deepspeed_ext.forecast.traffic import ReplicatedTraffic, ShardedTraffic
from tests.support.engines import BF16, OFFLOAD_OPTIMIZER, device, initialize, make_config
from tests.support.optimizers import MUON_CONFIG
from tests.support.transformers import FAMILIES, collate, samples

llama = FAMILIES["llama"]


def train_step(engine):
    for _ in range(engine.gradient_accumulation_steps()):
        engine.backward(engine(**collate(samples("llama", 2), device())).loss)
        engine.step()


def reductions(traffic, dtypes=(torch.float32, torch.bfloat16)):
    """The default dtypes are those of gradients. The ranks vote in integers, and add up norms in double precision."""
    return [each.bytes for each in traffic.collectives if "reduce" in each.name and each.dtype in dtypes]


def watch_unreduced_gradients(engine):
    """Returns a list that gets the bytes of this rank's own gradients whenever their reduction begins."""
    sizes = [0]
    if engine.zero_optimization_stage() < 3:
        reduction = engine.optimizer._backend.reduction
        begin = reduction.begin

        def measure_and_begin():
            held = [*(param.grad for param in engine.parameters()), *reduction.local._sums.values()]
            sizes.append(sum(gradient.nbytes for gradient in held if gradient is not None))
            begin()

        reduction.begin = measure_and_begin
    return sizes


def peaks_of_a_run(engine, steps):
    unreduced, found = watch_unreduced_gradients(engine), []
    for _ in range(steps):
        train_step(engine)
        now = dsx.summary(engine)
        state = now.master_bytes + now.moment_bytes + now.kept_bytes
        found.append((now.weight_bytes, now.gradient_bytes + unreduced[-1], state, now.parked_bytes))
    return highest(found)


def highest(rows):
    return tuple(map(max, zip(*rows, strict=True)))


def files_and_new_bytes(directory):
    """Counts the files of the latest checkpoint, and the bytes of arrays that it shares with no earlier one."""
    reader = Reader.open(directory)
    ranks = range(reader.manifest.world_size)
    files = {reader.folder(rank) / name: file for rank in ranks for name, file in reader.index(rank).files.items()}
    new = [file.size - file.header_size for path, file in files.items() if path.stat().st_nlink == 1]
    return len(files) + len(ranks) + 1, sum(new)


# A selection that stays, at each stage

# The embedding's three rows are sent packed. The head has nearly all of its rows selected, and is sent whole.
SELECTION = {"trainable": ["model.layers.1.mlp", "model.embed_tokens[-3:]", "lm_head[5:]"]}
SETTINGS = {
    "fp32": {"data_types": {"grad_accum_dtype": "bf16"}, "block": {"checkpoint": {"frozen_dtype": "bf16"}}},
    "bf16 in a window": {
        **BF16,
        "gradient_accumulation_steps": 2,
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"},
    },
    "autocast": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}, "zero": {"overlap_comm": True}},
}


def figures_of_a_run(config, directory):
    engine = initialize(llama(), config, AdamW)
    peaks = peaks_of_a_run(engine, 1)
    with Traffic() as traffic:
        train_step(engine)
    # Below stage 3, the ranks gather packed weights by a sum of bytes.
    gathered = sum(traffic.gathers) + sum(reductions(traffic, [torch.uint8]))
    engine.save_checkpoint(directory)
    return peaks, gathered, reductions(traffic), max(traffic.gathers)


@pytest.mark.stages(0, 1, 2, 3)
@pytest.mark.parametrize("name", SETTINGS)
def test_memory_traffic_buckets_and_checkpoint(name, stage, launch, tmp_path):
    settings = dict(SETTINGS[name])
    config = make_config(SELECTION | settings.pop("block", {}), **settings)
    forecast = Forecast(llama(), config, 2, "bf16")
    traffic = (ShardedTraffic if stage == 3 else ReplicatedTraffic)(forecast, 1)
    ranks = launch(2, figures_of_a_run, config=config, directory=tmp_path)
    _, gathered, gradients, largest_gather = ranks[0]

    peak = dataclasses.astuple(forecast.peak(1))
    assert peak == highest(peaks for peaks, *_ in ranks)
    assert dataclasses.astuple(traffic.cost(0)) == (0, gathered, sum(gradients))
    saves = checkpoint_cost(forecast, 1)
    assert (saves.most_files, saves.content_bytes) == files_and_new_bytes(tmp_path)
    if stage < 3:
        assert traffic.needed_on_device() - sum(peak) == max(2 * max(gradients), largest_gather)


@pytest.mark.stages(2, 3)
def test_columns_with_all_weights_kept(stage, launch, tmp_path):
    config = make_config({"schedule": {"type": "columns", "fraction": 0.3}, "keep_gathered": "all"})
    forecast = Forecast(llama(), config, 2, "bf16")
    cost = (ShardedTraffic if stage == 3 else ReplicatedTraffic)(forecast, 1).cost(math.inf)
    ranks = launch(2, figures_of_a_run, config=config, directory=tmp_path)
    _, gathered, gradients, _ = ranks[0]
    assert dataclasses.astuple(forecast.peak(1)) == highest(peaks for peaks, *_ in ranks)
    assert (cost.gathered, cost.reduced) == (gathered, sum(gradients))
    assert checkpoint_cost(forecast, 1).content_bytes == files_and_new_bytes(tmp_path)[1]


# Buckets at DeepSpeed's default size


def forecast_of_buckets(stage, *sizes):
    model = torch.nn.ParameterList(torch.empty(size, device="meta") for size in sizes)
    forecast = Forecast(model, {"zero_optimization": {"stage": stage, "deepspeed_ext": {}}}, 2, "bf16")
    return ReplicatedTraffic(forecast, 1).needed_on_device() - sum(dataclasses.astuple(forecast.peak(1)))


@pytest.mark.stages(0, 1, 2)
def test_a_bucket_holds_2_to_the_26_elements_or_one_tensor(stage):
    assert forecast_of_buckets(stage, *[2**24] * 40) == 2 * 4 * 2**26
    assert forecast_of_buckets(stage, 2**24, 2**30) == 2 * 4 * 2**30


def buckets_under_a_low_cap():
    """An engine with buckets of 2^26 elements would take gigabytes, so the cap is lowered for it and the forecast."""
    config = make_config({}, {"stage": 2, "reduce_bucket_size": 500_000_000})
    with mock.patch("deepspeed_ext.backends.buckets._MOST_ELEMENTS", 500):
        forecast = Forecast(llama(), config, 2, "bf16")
        planned = ReplicatedTraffic(forecast, 1).needed_on_device() - sum(dataclasses.astuple(forecast.peak(1)))
        engine = initialize(llama(), config, AdamW)
        with Traffic() as traffic:
            train_step(engine)
    return planned, max(reductions(traffic))


def test_the_engine_and_the_forecast_share_the_cap(launch):
    planned, largest = launch(2, buckets_under_a_low_cap)[0]
    assert 4 * 250 < largest <= 4 * 500 and planned == 2 * largest


# Schedules, on three ranks so that shards are padded

STAGES = [{"step": 0, "trainable": ["lm_head[20:]"]}, {"step": 2, "trainable": ["model.embed_tokens[::3]", "*norm"]}]
CONFIGS = {
    "lisa, keep": make_config({"schedule": {"type": "lisa", "every": 2, "layers": 1}, "on_freeze": "keep"}),
    "rows, offload": make_config({"schedule": {"type": "stages", "stages": STAGES}, "on_freeze": "offload"}, **BF16),
    "on the host": make_config({"trainable": ["*.mlp"]}, OFFLOAD_OPTIMIZER, zero_force_ds_cpu_optimizer=False, **BF16),
    "stage 2": make_config({"schedule": {"type": "stages", "stages": STAGES}}, {"stage": 2}, **BF16),
    "stage 0": make_config({"schedule": {"type": "badam", "every": 1}}, {"stage": 0}),
}


def peaks_of_a_new_run(config, steps):
    return peaks_of_a_run(initialize(llama(), config, AdamW), steps)


@pytest.mark.parametrize("name", CONFIGS)
def test_peaks_over_several_steps(name, launch):
    real = highest(launch(3, peaks_of_a_new_run, config=CONFIGS[name], steps=4))
    assert dataclasses.astuple(Forecast(llama(), CONFIGS[name], 3, "bf16").peak(4)) == pytest.approx(real, rel=0.02)


ROWS = [f"model.embed_tokens[{row}:{row + 6}]" for row in (0, 4, 10, 16)]


@pytest.mark.parametrize(
    ("keys", "on_freeze", "slack"),
    [
        ({"always": ["model.norm"]}, "drop", 1.1),
        ({}, "keep", 1.1),
        ({}, "offload", 1.25),
        ({"blocks": [*ROWS, "*.0.mlp.up_proj"]}, "drop", 3),
    ],
)
def test_no_draw_of_importance_takes_more_than_the_worst_case(keys, on_freeze, slack, launch):
    schedule = {"type": "importance", "every": 1, "fraction": 0.15, **keys}
    config = make_config({"schedule": schedule, "on_freeze": on_freeze}, **BF16)
    real = highest(launch(3, peaks_of_a_new_run, config=config, steps=10))
    for size, bound in zip(real, dataclasses.astuple(Forecast(llama(), config, 3, "bf16").peak(1)), strict=True):
        assert bound / slack <= size <= bound


def deep_llama():
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**llama().config.to_dict() | {"num_hidden_layers": 16})
    )


def saves_of_a_run(config, directory, steps):
    engine, found = initialize(deep_llama(), config, AdamW), []
    for step in range(steps):
        train_step(engine)
        engine.save_checkpoint(directory, step)
        found.append(files_and_new_bytes(directory))
    return found


def test_repeat_saves(launch, tmp_path):
    config = make_config({"schedule": {"type": "badam", "every": 1}})
    planned = checkpoint_cost(Forecast(deep_llama(), config, 3, "bf16"), 16)
    counts, new = zip(*launch(3, saves_of_a_run, config=config, directory=tmp_path, steps=16)[0], strict=True)
    assert (planned.most_files, planned.content_bytes) == (max(counts), new[0])
    assert planned.new_bytes == sum(new[1:]) // 15 > planned.changed_bytes


# Gathering at stage 3

NO_REUSE = {"stage3_max_reuse_distance": 0}
BUDGETS = {
    "none": make_config({"trainable": ["model.layers.1"]}, NO_REUSE),
    "some, in a window": make_config(
        {"trainable": ["model.layers.0.mlp", "lm_head[-3:]"], "keep_gathered": "3KB"},
        NO_REUSE | {"stage3_param_persistence_threshold": 10, "stage3_model_persistence_threshold": 40},
        gradient_accumulation_steps=2,
    ),
    "all": make_config({"trainable": ["model.layers.2"], "keep_gathered": "all"}, **BF16),
    "reused": make_config({"trainable": ["model.layers.1"]}, {"stage3_max_reuse_distance": 10**9}),
    "layers too large": make_config({"trainable": ["model.layers.1"]}, NO_REUSE | {"stage3_max_live_parameters": 400}),
}


def cost_of_a_step(config):
    engine = initialize(llama(), config, AdamW)
    train_step(engine)
    with Traffic() as traffic:
        train_step(engine)
    return dsx.summary(engine).gathered_bytes, sum(traffic.gathers), sum(reductions(traffic))


@pytest.mark.parametrize("name", BUDGETS)
def test_traffic_at_a_budget(name, launch):
    real = launch(2, cost_of_a_step, config=BUDGETS[name])[0]
    forecast = Forecast(llama(), BUDGETS[name], 2, "bf16")
    planned = dataclasses.astuple(ShardedTraffic(forecast, 1).cost(forecast.block.budget))
    # The forecast takes modules in the order of their definition, which inside a Llama layer is not how they run.
    assert planned == (pytest.approx(real, rel=0.05) if name == "layers too large" else real)


def peaks_with_the_configs_optimizer(config):
    model = llama()
    with torch.compiler.set_stance("force_eager"):
        return peaks_of_a_run(initialize(model, config, None, model_parameters=model.parameters()), 1)


@pytest.mark.stages(2, 3)
@pytest.mark.parametrize("optimizer", [MUON_CONFIG, {"type": "Adafactor", "params": {}}], ids=lambda own: own["type"])
def test_the_memory_of_an_optimizer_that_gets_whole_tensors(optimizer, stage, launch):
    selection = {"trainable": [*SELECTION["trainable"], "*.self_attn.*.weight[:, ::2]", "model.norm"]}
    config = make_config(selection, optimizer=optimizer)
    peaks = launch(3, peaks_with_the_configs_optimizer, config=config)
    assert dataclasses.astuple(Forecast(llama(), config, 3, "fp32").peak(1)) == highest(peaks)
