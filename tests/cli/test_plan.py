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
        run.status = status
        return printed.err if status == 1 else json.loads(printed.out) if "--json" in options else printed.out

    return run


def test_a_pattern_of_lr_scale_is_checked(plan):
    assert "lr_scale: pattern 'layers.0'" in plan(make_config({"lr_scale": {"layers.0": 0.5}}))


NO_BUDGET = make_config({"trainable": ["model.layers.1"]}, {"stage3_max_reuse_distance": 0})


def test_says_whether_a_job_below_stage_3_fits(plan):
    config = make_config({"trainable": ["model.layers.1"]}, {"stage": 2})
    assert "The job fits" in plan(config, "--device-memory", "80GB")
    assert "does not fit" in plan(config, "--device-memory", "1KB")


def test_says_that_the_draws_of_importance_are_an_example(plan):
    text = plan(make_config({"schedule": {"type": "importance", "every": 1, "fraction": 0.15}}), "--details")
    assert "in the worst case" in text and "the real draws depend on the gradients" in text


def test_takes_the_micro_batches_from_the_batch_sizes(plan):
    assert plan(make_config(train_batch_size=24, gradient_accumulation_steps="auto"), "--json")["micro_batches"] == 2


def test_names_the_budget_that_fits(plan):
    def fitting(memory):
        return plan(NO_BUDGET, "--device-memory", str(memory), "--activations", "1KB", "--json")

    planned = fitting("1 GiB")
    needed = planned["device"]["needed"]
    assert planned["device"]["budget"] == "all" and needed > sum(planned["peak_bytes"].values())
    assert fitting(planned["device_bytes"] - 1)["device"]["budget"] is None
    planned = fitting(planned["device_bytes"] + 3000)
    assert planned["device"]["budget"] == 3000 >= planned["budgets"]["fits the device"]["kept"] > 2900
    gathered = [planned["budgets"][name]["gathered"] for name in ("none", "fits the device", "all")]
    assert gathered[0] > gathered[1] > gathered[2] > 0
    assert '"keep_gathered": "all"}' in plan(NO_BUDGET, "--device-memory", "80GB")
    assert "does not fit" in plan(NO_BUDGET, "--device-memory", "1KB")


def test_shows_each_pattern(plan):
    config = make_config({"trainable": ["model.layers.1.mlp", "lm_head[-3:]", "!*down_proj"]})
    selections = plan(config, "--json")["selections"]
    assert [(entry["name"], entry["elements"]) for entry in selections] == [
        ("model.layers.1.mlp", 288),
        ("lm_head[-3:]", 24),
        ("!*down_proj", 288),
    ]
    assert "lm_head.weight[28:31]" in plan(config, "--details")


def test_shows_the_timeline(plan):
    text = plan(
        make_config({"schedule": {"type": "badam", "every": 2, "order": "descending"}}), "--steps", "7", "--details"
    )
    bars = [line.split()[1:] for line in text.splitlines() if "█" in line]
    assert bars == [["2", "····██·"], ["2", "··██···"], ["3", "██····█"]]


def llama(width, inner, layers, heads):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return transformers.LlamaConfig(vocab_size=128256, num_attention_heads=heads, num_key_value_heads=8, **sizes)


LLAMAS = {"8B": llama(4096, 14336, 32, 32), "70B": llama(8192, 28672, 80, 64)}
COLUMNS = {"schedule": {"type": "columns", "fraction": 0.1}}


@pytest.mark.weekly(size="70B")
@pytest.mark.weekly(devices=8)
@pytest.mark.weekly(memory="80GB")
@pytest.mark.parametrize("memory", ["24GB", "80GB"])
@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("size", LLAMAS)
def test_each_piece_of_advice_fits(plan, size, devices, memory):
    def planned(config, world_size, gradient_checkpointing, sequence_length=8192, **_):
        options = [f"--world-size={world_size}", f"--device-memory={memory}", f"--sequence-length={sequence_length}"]
        options += ["--json"]
        return plan(config, *options, *["--gradient-checkpointing"] * gradient_checkpointing, model=LLAMAS[size])

    zero = {"stage": 2, "deepspeed_ext": COLUMNS}
    first = planned({"bf16": {"enabled": True}, "train_batch_size": devices, "zero_optimization": zero}, devices, False)
    assert plan.status == (0 if first["fits"] else 3) and first["fits"] != bool(first["advice"])
    for advice in first["advice"]:
        again = planned(**advice)
        assert again["fits"] and plan.status == 0 and again["device_bytes"] <= advice["device_bytes"]


def test_the_verdict_comes_first_fits_on_a_screen_and_counts_host_memory(plan):
    offload = {"device": "cpu"}
    zero = {
        "stage": 3,
        "offload_optimizer": offload,
        "offload_param": offload,
        "deepspeed_ext": {"schedule": {"type": "lisa"}},
    }
    options = ["--world-size", "1", "--device-memory", "24GB", "--host-memory", "128GB", "--steps", "40"]
    lines = plan({"bf16": {"enabled": True}, "zero_optimization": zero}, *options, model=LLAMAS["70B"]).splitlines()
    assert plan.status == 3 and len(lines) < 24
    assert lines[0].startswith("The job does not fit") and " GB of 128.0 GB of host memory" in lines[0]
    pasted = json.loads("{" + "".join(line for line in lines if line.startswith(('  "', "    ", "  }"))) + "}")
    assert pasted == {"zero_optimization": zero}


def test_takes_a_block_as_run_does(plan, tmp_path, monkeypatch):
    block, expected = {"trainable": ["model.norm"]}, plan(CLEAN.encode(), "--json")
    (tmp_path / "block.yaml").write_text("trainable: [model.norm]")
    plain = {"zero_optimization": {"stage": 3}}
    assert plan(plain, "--json", "--block", str(tmp_path / "block.yaml")) == expected
    monkeypatch.setenv("DEEPSPEED_EXT_BLOCK", json.dumps(block))
    assert plan(plain, "--json") == expected
    assert "with a different trainable" in plan(make_config({"trainable": ["lm_head"]}))


def test_a_70b_model(plan):
    model = LLAMAS["70B"]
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
    as_written = {"config": None}
    assert plan(content, "--json") | as_written == plan(CLEAN.encode(), "--json") | as_written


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


def test_it_refuses_a_key_that_deepspeed_does_not_know(plan):
    assert "DeepSpeed refuses the config" in plan(make_config(zero={"stage3_max_live_parameter": 5}))


def test_the_command_prints_nothing_but_json(plan, tmp_path):
    expected = plan(CLEAN.encode(), "--json")
    command = ["deepspeed-ext", "plan", tmp_path, "--config", tmp_path / "ds.json", "--world-size", "3", "--json"]
    assert json.loads(subprocess.check_output(command, timeout=300)) == expected
