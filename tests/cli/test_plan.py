import json
import subprocess

import pytest
import transformers
from torch.optim import AdamW

import deepspeed_ext as dsx
from benchmarks.traffic import Traffic
from deepspeed_ext.checkpoint.storage.reader import Reader
from deepspeed_ext.cli import main
from tests.support.engines import BF16, OFFLOAD_OPTIMIZER, device, initialize, make_config
from tests.support.transformers import FAMILIES, collate, samples
from tests.test_refusals import REFUSED

STAGES = [{"step": 0, "trainable": ["lm_head[20:]"]}, {"step": 2, "trainable": ["model.embed_tokens[::3]", "*norm"]}]
CONFIGS = {
    "badam": make_config({"schedule": {"type": "badam", "every": 1}}, **BF16),
    "lisa, keep": make_config({"schedule": {"type": "lisa", "every": 2, "layers": 1}, "on_freeze": "keep"}),
    "rows, offload": make_config({"schedule": {"type": "stages", "stages": STAGES}, "on_freeze": "offload"}, **BF16),
    "on the host": make_config({"trainable": ["*.mlp"]}, OFFLOAD_OPTIMIZER, zero_force_ds_cpu_optimizer=False, **BF16),
    "stage 2": make_config({"schedule": {"type": "stages", "stages": STAGES}}, {"stage": 2}, **BF16),
    "stage 0": make_config({"schedule": {"type": "badam", "every": 1}}, {"stage": 0}),
    "everything": make_config({}, data_types={"grad_accum_dtype": "fp32"}, **BF16),
}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(config, *options, model=None):
        model = model or FAMILIES["llama"]().config
        model.architectures = ["LlamaForCausalLM"]
        model.save_pretrained(tmp_path)
        (tmp_path / "ds.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        capsys.readouterr()
        status = main(["plan", str(tmp_path), "--config", str(tmp_path / "ds.json"), "--world-size", "3", *options])
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in options else printed.out

    return run


def peaks_of_a_real_run(config, steps):
    engine = initialize(FAMILIES["llama"](), config, AdamW)
    peaks = dict.fromkeys(["weights", "gradients", "optimizer", "parked"], 0)
    for _ in range(steps):
        engine.backward(engine(**collate(samples("llama", 2), device())).loss)
        local = sum(param.grad.nbytes for param in engine.parameters() if param.grad is not None)
        engine.step()
        now = dsx.summary(engine)
        sizes = now.weight_bytes, now.gradient_bytes + local, now.master_bytes + now.moment_bytes + now.kept_bytes
        peaks = {kind: max(peaks[kind], size) for kind, size in zip(peaks, (*sizes, now.parked_bytes), strict=True)}
    return peaks


@pytest.mark.parametrize(
    ("keys", "on_freeze", "slack"),
    [
        ({"always": ["model.norm"]}, "drop", 1.1),
        ({}, "keep", 1.1),
        ({}, "offload", 1.25),
        (
            {"blocks": [f"model.embed_tokens[{row}:{row + 6}]" for row in (0, 4, 10, 16)] + ["*.0.mlp.up_proj"]},
            "drop",
            3,
        ),
    ],
)
def test_no_draw_of_importance_takes_more_than_the_worst_case(keys, on_freeze, slack, plan, launch):
    schedule = {"type": "importance", "every": 1, "fraction": 0.15, **keys}
    config = make_config({"schedule": schedule, "on_freeze": on_freeze}, **BF16)
    ranks = launch(3, peaks_of_a_real_run, config=config, steps=10)
    for kind, bound in plan(config, "--steps", "1", "--json")["peak_bytes"].items():
        assert bound / slack <= max(peaks[kind] for peaks in ranks) <= bound, kind
    assert "in the worst case" in plan(config) and "the real draws depend on the gradients" in plan(config)


def test_a_pattern_of_lr_scale_is_checked(plan):
    assert "lr_scale: pattern 'layers.0'" in plan(make_config({"lr_scale": {"layers.0": 0.5}}))


@pytest.mark.parametrize("name", CONFIGS)
def test_bytes_are_those_of_a_real_run(name, plan, launch):
    ranks = launch(3, peaks_of_a_real_run, config=CONFIGS[name], steps=4)
    planned = plan(CONFIGS[name], "--steps", "4", "--json")
    real = {kind: max(peaks[kind] for peaks in ranks) for kind in ranks[0]}
    assert planned["peak_bytes"] == pytest.approx(real, rel=0.02)
    assert (planned["peak_bytes"] == planned["full_fine_tuning_bytes"]) == (name == "everything")


NO_REUSE = {"stage3_max_reuse_distance": 0}
BUDGETS = {
    "none": make_config({"trainable": ["model.layers.1"]}, NO_REUSE),
    "some, in a window": make_config(
        {"trainable": ["model.layers.0.mlp", "lm_head[-3:]"], "keep_gathered": "3KB"},
        NO_REUSE | {"stage3_param_persistence_threshold": 10},
        gradient_accumulation_steps=2,
    ),
    "all": make_config({"trainable": ["model.layers.2"], "keep_gathered": "all"}, **BF16),
    "reused": make_config({"trainable": ["model.layers.1"]}, {"stage3_max_reuse_distance": 10**9}),
    "layers too large": make_config({"trainable": ["model.layers.1"]}, NO_REUSE | {"stage3_max_live_parameters": 400}),
}


def cost_of_a_real_step(config):
    engine = initialize(FAMILIES["llama"](), config, AdamW)
    for _ in range(2):
        with Traffic() as traffic:
            for _ in range(engine.gradient_accumulation_steps()):
                engine.backward(engine(**collate(samples("llama", 2), device())).loss)
                engine.step()
    reduced = sum(traffic.gradient_reductions)
    return {"kept": dsx.summary(engine).gathered_bytes, "gathered": sum(traffic.gathers), "reduced": reduced}


@pytest.mark.parametrize("name", BUDGETS)
def test_traffic_is_that_of_a_real_step(name, plan, launch):
    real = launch(2, cost_of_a_real_step, config=BUDGETS[name])[0]
    planned = plan(BUDGETS[name], "--world-size", "2", "--json")["budgets"]["this config"]
    # The forecast takes modules in the order of their definition, which inside a Llama layer is not how they run.
    assert planned == (pytest.approx(real, rel=0.05) if name == "layers too large" else real)


@pytest.mark.parametrize("number", [0, 1, 2])
def test_traffic_below_stage_3_is_that_of_a_real_step(number, plan, launch):
    config = make_config({"trainable": ["model.layers.1"]}, {"stage": number}, gradient_accumulation_steps=2)
    real = launch(2, cost_of_a_real_step, config=config)[0]
    (planned,) = plan(config, "--world-size", "2", "--json")["budgets"].values()
    # Each round ends with three 32-bit numbers for each of the layer's 9 tensors.
    assert planned == real | {"reduced": real["reduced"] - 3 * 4 * 9 * (2 if number == 2 else 1)}
    assert "The job fits" in plan(config, "--device-memory", "80GB")
    assert "does not fit" in plan(config, "--device-memory", "1KB")


def test_names_the_budget_that_fits(plan):
    def fitting(memory):
        return plan(BUDGETS["none"], "--device-memory", str(memory), "--activations", "1KB", "--json")

    planned = fitting("1 GiB")
    needed = planned["device"]["needed"]
    assert planned["device"]["budget"] == "all" and needed > sum(planned["peak_bytes"].values())
    assert fitting(needed + 999)["device"]["budget"] is None
    planned = fitting(needed + 4000)
    assert planned["device"]["budget"] == 3000 >= planned["budgets"]["fits the device"]["kept"] > 2900
    gathered = [planned["budgets"][name]["gathered"] for name in ("none", "fits the device", "all")]
    assert gathered[0] > gathered[1] > gathered[2] > 0
    assert '"keep_gathered": "all" fits in 80.0 GB' in plan(BUDGETS["none"], "--device-memory", "80GB")
    assert "does not fit" in plan(BUDGETS["none"], "--device-memory", "1KB")


def test_shows_each_pattern(plan):
    config = make_config({"trainable": ["model.layers.1.mlp", "lm_head[-3:]", "!*down_proj"]})
    selections = plan(config, "--json")["selections"]
    assert [(entry["name"], entry["elements"]) for entry in selections] == [
        ("model.layers.1.mlp", 288),
        ("lm_head[-3:]", 24),
        ("!*down_proj", 288),
    ]
    assert "lm_head.weight[28:31]" in plan(config)


def test_shows_the_timeline(plan):
    text = plan(make_config({"schedule": {"type": "badam", "every": 2, "order": "descending"}}), "--steps", "7")
    bars = [line.split()[1:] for line in text.splitlines() if "█" in line]
    assert bars == [["2", "····██·"], ["2", "··██···"], ["3", "██····█"]]


def test_a_70b_model(plan):
    model = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    config = make_config({"schedule": {"type": "badam"}}, bf16={"enabled": "auto"})
    planned = plan(config, "--json", "--world-size", "512", model=model)
    assert planned["total_elements"] == 70_553_706_496
    assert planned["peak_bytes"]["optimizer"] == 12 * 855_654_400 // 512
    assert sorted(block for entry in planned["timeline"] for block in entry["blocks"]) == list(range(80))
    saves, layer = planned["checkpoints"], 14 * 855_654_400
    assert (saves["saves"], saves["most_files"], saves["changed_bytes"]) == (80, 16 * 512 + 1, layer)
    assert saves["content_bytes"] == 2 * 70_553_706_496 + 12 * 855_654_400 and layer < saves["new_bytes"] < 1.3 * layer


def files_and_new_bytes(config, directory, steps):
    engine, found = initialize(deep_llama(), config, AdamW), []
    for step in range(steps):
        engine.backward(engine(**collate(samples("llama", 2), device())).loss)
        engine.step()
        engine.save_checkpoint(directory, step)
        reader = Reader.open(directory)
        files = {reader.folder(r) / name: file for r in range(3) for name, file in reader.index(r).files.items()}
        new = [file.size - file.header_size for path, file in files.items() if path.stat().st_nlink == 1]
        found.append((len(files) + 3 + 1, sum(new)))
    return found


def deep_llama():
    config = FAMILIES["llama"]().config.to_dict() | {"num_hidden_layers": 16}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))


def test_the_forecast_of_checkpoints_is_what_a_run_saves(plan, launch, tmp_path):
    config = make_config({"schedule": {"type": "badam", "every": 1}})
    planned = plan(config, "--json", model=deep_llama().config)["checkpoints"]
    counts, new = zip(
        *launch(3, files_and_new_bytes, config=config, directory=tmp_path / "run", steps=16)[0], strict=True
    )
    assert (planned["most_files"], planned["content_bytes"]) == (max(counts), new[0])
    assert planned["new_bytes"] == sum(new[1:]) // 15 > planned["changed_bytes"]


CLEAN = '{\n"zero_optimization": {"stage": 3, "deepspeed_ext": {"trainable": ["model.norm"]}}\n}'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n}", ", // a comment\n}").encode(),
        CLEAN.replace('["model.norm"]', '"model.norm"').encode(),
    ],
    ids=["BOM", "CRLF", "comment", "lone string"],
)
def test_files_as_people_save_them(content, plan):
    assert plan(content, "--json") == plan(CLEAN.encode(), "--json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN[:-3], "cannot read"),
        ("[]", "does not hold a JSON object"),
        ('{"a": 1, "a": 2}', "'a' twice"),
        ('{"zero_optimization": {"stage": 3}}', "deepspeed_ext block"),
        (CLEAN.replace("model.norm", "model.nrom"), "did you mean 'model.norm'"),
    ],
)
def test_mistakes_are_named(content, message, plan):
    assert message in plan(content.encode())


@pytest.mark.parametrize("message", REFUSED)
def test_it_refuses_what_initialize_refuses(message, plan):
    assert message in " ".join(plan(make_config(**REFUSED[message])).split())


def test_it_refuses_a_key_that_deepspeed_does_not_know_and_rows_for_lamb(plan):
    assert "DeepSpeed refuses the config" in plan(make_config(zero={"stage3_max_live_parameter": 5}))
    assert "LAMB does not" in " ".join(
        plan(make_config({"trainable": ["lm_head[1]"]}, optimizer={"type": "Lamb"})).split()
    )


def test_the_command_prints_nothing_but_json(plan, tmp_path):
    expected = plan(CLEAN.encode(), "--json")
    command = ["deepspeed-ext", "plan", tmp_path, "--config", tmp_path / "ds.json", "--world-size", "3", "--json"]
    assert json.loads(subprocess.check_output(command, timeout=300)) == expected
