import pytest
import torch
import transformers as tf

from tests.frameworks.support import assert_same_weights, moved
from tests.support.engines import device, optimizer_class, our_warnings, weights
from tests.support.models import build, seeded
from tests.support.trainer import (
    BATCH,
    CLIP,
    SETTINGS,
    InOrderTrainer,
    arguments,
    assert_same_training,
    auto_config,
    clean_state,
    start_weights,
    train,
    unsharded,
)
from tests.support.transformers import FAMILIES, VOCABULARY, collate, samples

pytestmark = pytest.mark.every_stage

IMAGE_TOKEN, PATCHES = 0, 4


def llava():
    size = {"hidden_size": 8, "intermediate_size": 10, "num_attention_heads": 2}
    text = tf.LlamaConfig(**size, num_hidden_layers=2, vocab_size=VOCABULARY, initializer_range=0.3, use_cache=False)
    vision = tf.CLIPVisionConfig(**size, num_hidden_layers=3, image_size=4, patch_size=2)
    config = tf.LlavaConfig(text_config=text, vision_config=vision, image_token_index=IMAGE_TOKEN)
    return tf.LlavaForConditionalGeneration(config)


def conversations(steps, text_only):
    data = samples("llama", steps * BATCH)
    for index, sample in enumerate(data):
        if index // BATCH not in text_only:
            sample["input_ids"] = torch.cat([torch.full([PATCHES], IMAGE_TOKEN), sample["input_ids"]])
            sample["labels"] = torch.cat([torch.full([PATCHES], -100), sample["labels"]])
            sample["pixel_values"] = torch.randn(3, 4, 4, generator=seeded(index))
    return data


@pytest.mark.ranks(2)
def test_badam_passes_through_the_blocks_that_llava_does_not_use(tmp_path):
    names = [name for name, _ in build(llava).named_modules()]
    blocks = [name for name in names if name.split(".")[-2:-1] == ["layers"]]
    assert ["vision" in block for block in blocks] == [True, True, True, False, False]
    # The second vision block has momentum when its text-only step comes. The third is never used.
    steps = 2 * len(blocks)
    data = conversations(steps, text_only={3, 7})
    config = auto_config({"schedule": {"type": "badam", "every": 2, "order": "ascending", "always": []}})

    def run(folder, seed, resume=None):
        model = build(llava, seed)
        with clean_state():
            args = arguments(tmp_path / folder, config, steps, save_strategy="steps", save_steps=5)
            train(model, args, data, resume=resume)
        return weights(model)

    start = start_weights(build(llava))
    with our_warnings() as warnings:
        end = run("unbroken", 0)
    assert [[block for block in blocks if block in warning] for warning in warnings] == [[blocks[1]], [blocks[2]]]
    assert all("zero gradient" in warning for warning in warnings)

    # With zero gradients only weight decay moves anything, and Trainer exempts biases and norms.
    unused = {name for name in start if name.startswith(blocks[2]) and start[name].dim() == 1}
    assert moved(end, start) == {name for name in start if name.startswith(tuple(blocks))} - unused
    expected = unsharded(llava, start, data, [[blocks[step // 2]] for step in range(steps)])
    assert_same_training(end, expected, start)
    assert_same_weights(run("resumed", 1, tmp_path / "unbroken" / "checkpoint-5"), end)


def schedule_free(directory, steps, seed=0, resume=None):
    """The weights at the end, and the number of steps that each param group has counted."""
    model, data = build(FAMILIES["llama"], seed), samples("llama", steps * BATCH)
    options = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "warmup_steps": 3}
    # An evaluation switches the optimizer's mode, and the next step switches it back.
    every = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    with clean_state():
        args = arguments(directory, auto_config({}), steps, **options, **every)
        trainer = InOrderTrainer(model, args, collate, train_dataset=data, eval_dataset=data[:2])
        trainer.train(resume_from_checkpoint=resume)
    zero = trainer.model_wrapped.optimizer
    assert isinstance(zero, optimizer_class(trainer.model_wrapped))
    assert type(zero.optimizer).__name__ == "AdamWScheduleFree"
    return weights(model), [group["k"] for group in zero.param_groups]


@pytest.mark.stages(3, 2)
@pytest.mark.ranks(2)
def test_schedule_free_adamw_with_two_groups_gives_the_weights_of_pytorch(tmp_path):
    from schedulefree import AdamWScheduleFree

    end, counts = schedule_free(tmp_path / "unbroken", 3)
    model, data = build(FAMILIES["llama"]).to(device()), samples("llama", 3 * BATCH)
    start = start_weights(model)
    matrices, norms = ([param for param in model.parameters() if param.dim() == dim] for dim in (2, 1))
    groups = [{"params": matrices}, {"params": norms, "weight_decay": 0.0}]
    optimizer = AdamWScheduleFree(groups, **SETTINGS, warmup_steps=3)
    optimizer.train()
    for step in range(3):
        optimizer.zero_grad()
        model(**collate(data[step * BATCH : (step + 1) * BATCH], device())).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
    optimizer.eval()  # Trainer evaluates after its last step too
    assert counts == [3, 3]
    assert_same_training(end, dict(model.named_parameters()), start)
    resumed, counts = schedule_free(tmp_path / "resumed", 3, 1, tmp_path / "unbroken" / "checkpoint-2")
    assert counts == [3, 3]
    assert_same_weights(resumed, end)
