"""The config alone, under Hugging Face Trainer and Accelerate, against unsharded PyTorch."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from transformers import AutoModelForCausalLM, TrainerCallback

from deepspeed_ext.cli import main
from tests.support import trainer as support
from tests.support.engines import device, optimizer_class, weights
from tests.support.models import build
from tests.support.runs import on_first_rank
from tests.support.trainer import BATCH, arguments, assert_same_training, auto_config, clean_state, train, unsharded
from tests.support.transformers import FAMILIES, collate, samples
from tests.support.versions import checkpointing

pytestmark = pytest.mark.every_stage

LAYERS = {
    "llama": ["model.layers.0", "model.layers.1", "model.layers.2"],
    "gpt2": ["transformer.h.0", "transformer.h.1", "transformer.h.2"],
    "t5": ["encoder.block.0", "encoder.block.1", "decoder.block.0", "decoder.block.1"],
    "moe": ["model.layers.0", "model.layers.1", "model.layers.2"],
    "two towers": [f"{tower}_model.encoder.layers.{index}" for tower in ("text", "vision") for index in range(2)],
}
BADAM = {"type": "badam", "every": 2, "order": "descending", "blocks": "auto"}
LLAMA = FAMILIES["llama"]


def badam_selections(family, steps):
    return [[LAYERS[family][-1 - step // 2 % len(LAYERS[family])]] for step in range(steps)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "reentrant"), [("llama", True), ("gpt2", None), ("t5", True), ("moe", False), ("two towers", True)]
)
def test_trainer(family, reentrant, tmp_path):
    steps, model = 2 * len(LAYERS[family]), build(FAMILIES[family])
    start, data = support.start_weights(model), samples(family, steps * BATCH)
    recompute = {checkpointing(): True, f"{checkpointing()}_kwargs": {"use_reentrant": reentrant}}
    json_optimizer = family == "gpt2"
    with clean_state():
        config = auto_config({"schedule": BADAM | {"always": []}}, json_optimizer)
        train(model, arguments(tmp_path, config, steps, **({} if reentrant is None else recompute)), data)
    expected = unsharded(
        FAMILIES[family], start, data, badam_selections(family, steps), decay_everything=json_optimizer
    )
    assert_same_training(weights(model), expected, start)


@pytest.mark.every_stage(1, family="llama")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_accelerate(family):
    """LISA with all layers but one, so that the sets overlap, and with what lies outside the layers."""
    steps, model, layers = 4, build(FAMILIES[family]), LAYERS[family]
    start, data = support.start_weights(model), samples(family, steps * BATCH)
    schedule = {"type": "lisa", "every": 1, "layers": len(layers) - 1, "always": "auto"}
    config = {**auto_config({"schedule": schedule}), "gradient_clipping": support.CLIP, "bf16": {"enabled": False}}
    config["train_micro_batch_size_per_gpu"] = BATCH // 2
    selections = []
    with clean_state():
        PartialState(cpu=support.ON_CPU)
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False))
        optimizer = torch.optim.AdamW(model.parameters(), **support.SETTINGS)
        engine, optimizer = accelerator.prepare(model, optimizer)
        assert isinstance(engine.optimizer, optimizer_class(engine))
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = support.SETTINGS["lr"] * (1 - step / steps)
            batch = data[step * BATCH : (step + 1) * BATCH][dist.get_rank() :: 2]
            accelerator.backward(engine(**collate(batch, device()))["loss"])
            optimizer.step()
            optimizer.zero_grad()
            (resting,) = [path for path in layers if not next(model.get_submodule(path).parameters()).requires_grad]
            selections.append(["*", f"!{resting}"])
    assert len({resting for _, resting in selections}) > 1
    expected = unsharded(FAMILIES[family], start, data, selections, decay_everything=True)
    assert_same_training(weights(model), expected, start)


class Flipper(TrainerCallback):
    """As people write them for LISA: it knows nothing of the package."""

    def __init__(self, selections):
        self.selections = selections

    def flip(self, model, step):
        for name, param in model.named_parameters():
            param.requires_grad = name.startswith(tuple(self.selections[step]))

    def on_step_begin(self, args, state, control, model, **_):
        self.flip(model, state.global_step)


@pytest.mark.every_stage(0)
@pytest.mark.ranks(2)
def test_a_callback_that_flips_flags_and_norms_thawed_later_get_no_decay(tmp_path):
    selections = [["model.layers.0.mlp"], ["model.layers.1"], ["model.layers.1", "model.norm"], ["lm_head"]]
    model, callback = build(LLAMA), Flipper(selections)
    start, data = support.start_weights(model), samples("llama", 4 * BATCH)
    callback.flip(model, 0)  # so that Trainer's no-decay group starts empty
    with clean_state():
        train(model, arguments(tmp_path, auto_config({}), 4), data, callbacks=[callback])
    assert_same_training(weights(model), unsharded(LLAMA, start, data, selections), start)


class Generates(TrainerCallback):
    def on_evaluate(self, args, state, control, model, **_):
        self.tokens = model.generate(torch.tensor([[3, 4]], device=device()), min_new_tokens=2, max_new_tokens=2)


def run_with_saves(directory, seed, resume=None, **overrides):
    """Loaded under zero.Init, as a script would load it, with evaluation, generation and saves between steps."""
    with clean_state():
        config = auto_config({"schedule": BADAM}, reduce_bucket_size="auto", stage3_prefetch_bucket_size="auto")
        saving = {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 2, "eval_strategy": "steps"}
        args = arguments(directory / f"run{seed}", config, 7, eval_steps=3, **saving | overrides)
        model = AutoModelForCausalLM.from_pretrained(directory / f"base{seed}")
        assert (model.lm_head.weight.numel() == 0) == (config["zero_optimization"]["stage"] == 3)
        callback = Generates()
        data = samples("llama", 7 * BATCH)
        trainer = train(model, args, data, resume=resume, eval_dataset=data[:6], callbacks=[callback])
        assert callback.tokens.shape == (1, 4)
        trainer.save_model(directory / f"final{seed}")
    return trainer.state.best_global_step


def saved_weights(directory):
    return dict(AutoModelForCausalLM.from_pretrained(directory).named_parameters())


@pytest.mark.every_stage(2)
def test_an_interrupted_run_equals_an_unbroken_one(launch, tmp_path):
    for seed in range(4):
        build(LLAMA, seed).save_pretrained(tmp_path / f"base{seed}")
    start, data = saved_weights(tmp_path / "base0"), samples("llama", 7 * BATCH)
    launch(2, run_with_saves, directory=tmp_path, seed=0, save_total_limit=3)
    unbroken = saved_weights(tmp_path / "final0")
    assert_same_training(unbroken, unsharded(LLAMA, start, data, badam_selections("llama", 7)), start)

    middle_of_an_interval = str(tmp_path / "run0" / "checkpoint-3")
    launch(2, run_with_saves, directory=tmp_path, seed=1, resume=middle_of_an_interval)
    torch.testing.assert_close(saved_weights(tmp_path / "final1"), unbroken, atol=0, rtol=0)
    launch(3, run_with_saves, directory=tmp_path, seed=2, resume=middle_of_an_interval, save_total_limit=1)
    assert_same_training(saved_weights(tmp_path / "final2"), unbroken, start)
    assert [path.name for path in (tmp_path / "run2").glob("checkpoint-*")] == ["checkpoint-7"]

    # The worst loss counts as the best, so that the end has to go back.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    step, _ = launch(2, run_with_saves, directory=tmp_path, seed=3, **best)
    assert step < 7
    start = saved_weights(tmp_path / "base3")
    expected = unsharded(LLAMA, start, data, badam_selections("llama", step), total=7)
    assert_same_training(saved_weights(tmp_path / "final3"), expected, start)


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
def test_evaluate_before_train(tmp_path):
    data = samples("llama", 2 * BATCH)

    def evaluated(model, block):
        args = arguments(tmp_path, auto_config(block, json_optimizer=True), 2)
        trainer = support.InOrderTrainer(model, args, train_dataset=data, eval_dataset=data[:4], data_collator=collate)
        assert trainer.evaluate()["eval_loss"] > 0
        assert all(param.requires_grad for param in model.parameters())
        return trainer

    # Trainer destroys the engine that it made for evaluation and then trains on it. When this stops failing,
    # integrations/trainer.py may no longer be needed.
    with clean_state(), pytest.raises((RuntimeError, AttributeError), match=r"must be 2-D|'backward'"):
        evaluated(build(LLAMA), None).train()

    model = build(LLAMA)
    start = support.start_weights(model)
    with clean_state():
        evaluated(model, {"schedule": BADAM}).train()
    expected = unsharded(LLAMA, start, data, badam_selections("llama", 2), decay_everything=True)
    assert_same_training(weights(model), expected, start)


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
def test_saves_without_the_whole_model_resume_and_export(tmp_path):
    data = samples("llama", 2 * BATCH)

    def run(resume=None):
        config = auto_config({"schedule": BADAM}, stage3_gather_16bit_weights_on_model_save=False)
        with clean_state():
            args = arguments(tmp_path, config, 2, save_strategy="steps", save_steps=1)
            trainer = train(build(LLAMA), args, data, resume=resume)
            trainer.save_model(str(tmp_path / "final"))
            return weights(trainer.model)

    end = run()
    assert_same_training(run(str(tmp_path / "checkpoint-1")), end, support.start_weights(build(LLAMA)))
    assert not list(tmp_path.rglob("model.safetensors"))
    dist.barrier()
    for name in ("checkpoint-2", "final"):
        on_first_rank(lambda name=name: main(["export", str(tmp_path / name), str(tmp_path / f"{name}-out")]))
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / f"{name}-out").to(device())
        torch.testing.assert_close(dict(exported.named_parameters()), end, atol=0, rtol=0)
