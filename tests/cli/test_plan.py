import json
import subprocess

import pytest
import transformers

from deepspeed_ext.cli import main
from tests.support.engines import make_config
from tests.support.transformers import FAMILIES
from tests.test_refusals import REFUSED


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


def test_a_pattern_of_lr_scale_is_checked(plan):
    assert "lr_scale: pattern 'layers.0'" in plan(make_config({"lr_scale": {"layers.0": 0.5}}))


NO_BUDGET = make_config({"trainable": ["model.layers.1"]}, {"stage3_max_reuse_distance": 0})


def test_says_whether_a_job_below_stage_3_fits(plan):
    config = make_config({"trainable": ["model.layers.1"]}, {"stage": 2})
    assert "The job fits" in plan(config, "--device-memory", "80GB")
    assert "does not fit" in plan(config, "--device-memory", "1KB")


def test_says_that_the_draws_of_importance_are_an_example(plan):
    text = plan(make_config({"schedule": {"type": "importance", "every": 1, "fraction": 0.15}}))
    assert "in the worst case" in text and "the real draws depend on the gradients" in text


def test_takes_the_micro_batches_from_the_batch_sizes(plan):
    assert plan(make_config(train_batch_size=24, gradient_accumulation_steps="auto"), "--json")["micro_batches"] == 2


def test_names_the_budget_that_fits(plan):
    def fitting(memory):
        return plan(NO_BUDGET, "--device-memory", str(memory), "--activations", "1KB", "--json")

    planned = fitting("1 GiB")
    needed = planned["device"]["needed"]
    assert planned["device"]["budget"] == "all" and needed > sum(planned["peak_bytes"].values())
    assert fitting(needed + 999)["device"]["budget"] is None
    planned = fitting(needed + 4000)
    assert planned["device"]["budget"] == 3000 >= planned["budgets"]["fits the device"]["kept"] > 2900
    gathered = [planned["budgets"][name]["gathered"] for name in ("none", "fits the device", "all")]
    assert gathered[0] > gathered[1] > gathered[2] > 0
    assert '"keep_gathered": "all" fits in 80.0 GB' in plan(NO_BUDGET, "--device-memory", "80GB")
    assert "does not fit" in plan(NO_BUDGET, "--device-memory", "1KB")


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
    assert "FusedLamb is not known to" in " ".join(
        plan(make_config({"trainable": ["lm_head[1]"]}, optimizer={"type": "Lamb"})).split()
    )


def test_the_command_prints_nothing_but_json(plan, tmp_path):
    expected = plan(CLEAN.encode(), "--json")
    command = ["deepspeed-ext", "plan", tmp_path, "--config", tmp_path / "ds.json", "--world-size", "3", "--json"]
    assert json.loads(subprocess.check_output(command, timeout=300)) == expected
