"""By default, ``badam`` and ``importance`` train throughout what cannot be taken as pretrained."""

import json

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch import nn

import deepspeed_ext as dsx
from deepspeed_ext.cli import main
from deepspeed_ext.config.block import parse_schedule
from deepspeed_ext.model.restrictions import RecordedSelection
from deepspeed_ext.schedules import bind
from deepspeed_ext.selection import labels, subtract
from tests.schedules.test_schedules import bound, llava
from tests.support.engines import device, initialize, make_config, our_warnings, train_step, trainable_names, weights
from tests.support.models import WIDTH, Block, Net, build
from tests.support.transformers import FAMILIES, VOCABULARY, collate, samples
from tests.support.twin import Twin

BADAM = {"type": "badam", "every": 2, "order": "ascending"}
IMPORTANCE = {"type": "importance", "every": 2, "fraction": 0.3}
BERT = {"num_hidden_layers": 2}


def always(model, settings=BADAM):
    return labels(bound(settings, model).always)


def llama_classifier():
    return tf.LlamaForSequenceClassification(FAMILIES["llama"]().config)


def with_lora(make, **options):
    return lambda: get_peft_model(make(), LoraConfig(**{"target_modules": ["q_proj"], **options}))


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.kinds = nn.Embedding(13, WIDTH), nn.Embedding(2, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(3))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2))

    batch = staticmethod(Net.batch)

    def forward(self, tokens):
        hidden = self.embed(tokens) + self.kinds(tokens % 2)
        for layer in self.layers:
            hidden = layer(hidden)
        return (self.head(self.norm(hidden)) - 1).square().mean()


def around_a_backbone():
    parts = {"body": FAMILIES["llama"]().model, "labels": nn.Embedding(3, 8), "out": nn.Linear(8, VOCABULARY)}
    return nn.ModuleDict(parts)


MODELS = {
    **{family: (FAMILIES[family], []) for family in ("llama", "gpt2", "t5", "moe")},
    "two towers": (FAMILIES["two towers"], ["visual_projection", "text_projection"]),
    "llama classifier": (llama_classifier, ["score"]),
    "distilbert": (
        lambda: tf.DistilBertForSequenceClassification(tf.DistilBertConfig(n_layers=2)),
        ["pre_classifier", "classifier"],
    ),
    "bert": (lambda: tf.BertForSequenceClassification(tf.BertConfig(**BERT)), ["bert.pooler", "classifier"]),
    "masked": (lambda: tf.BertForMaskedLM(tf.BertConfig(**BERT)), []),
    "vit": (lambda: tf.ViTForImageClassification(tf.ViTConfig(**BERT)), ["classifier"]),
    "swin": (lambda: tf.SwinForImageClassification(tf.SwinConfig(depths=[1, 2], num_heads=[3, 6])), ["classifier"]),
    "whisper": (lambda: tf.WhisperForAudioClassification(tf.WhisperConfig()), ["projector", "classifier"]),
    "llava": (llava, ["model.multi_modal_projector"]),
    "modules_to_save": (with_lora(llama_classifier, task_type="SEQ_CLS"), ["*score.modules_to_save"]),
    "a saved vocabulary head": (with_lora(FAMILIES["llama"], modules_to_save=["lm_head"]), ["*.modules_to_save"]),
    "an adapter on the head": (with_lora(FAMILIES["llama"], target_modules=["q_proj", "lm_head"]), ["*lm_head.lora_*"]),
    "a plain language model": (Net, []),
    "a plain regressor": (Regressor, ["head"]),
    "around a backbone": (around_a_backbone, ["labels", "out"]),
}


@pytest.mark.filterwarnings("ignore:the schedule will never switch")
@pytest.mark.parametrize("kind", MODELS)
def test_what_is_new_in_each_kind_of_model(kind):
    make, patterns = MODELS[kind]
    with torch.device("meta"):
        model = make()
    expected = always(model, BADAM | {"always": patterns})
    assert always(model) == expected
    assert always(model, IMPORTANCE | {"fraction": 0.5, "blocks": "auto"}) == expected


@pytest.mark.parametrize("family", ["RTDetr", "DFine", "DeformableDetr"])
def test_whatever_depends_on_a_detectors_labels_is_new(family):
    cls = getattr(tf, f"{family}ForObjectDetection")
    options = {"backbone_config": tf.ResNetConfig(out_features=["stage4"])} if family == "DeformableDetr" else {}
    with torch.device("meta"):
        model, other = (cls(cls.config_class(num_labels=count, decoder_layers=2, **options)) for count in (7, 11))
    new = {name for name, param in model.named_parameters() if param.shape != other.get_parameter(name).shape}
    assert any("class_embed" in name for name in new)
    for settings in (BADAM, IMPORTANCE):
        assert new <= set(always(model, settings))


def test_a_linear_patch_embedding_is_pretrained():
    model = Regressor()
    model.patch_embed, model.box_embed = nn.Linear(3, WIDTH), nn.Sequential(nn.Linear(WIDTH, 4), nn.LayerNorm(4))
    assert always(model) == always(model, BADAM | {"always": ["head", "box_embed"]})


def test_flags_and_listed_blocks_are_respected():
    model = Regressor()
    model.head[0].requires_grad_(False)
    assert always(model, BADAM | {"blocks": ["layers.0", "head.1.weight[0]"]}) == ["head.1.bias"]
    assert always(model, BADAM | {"always": []}) == []


def test_a_head_that_fills_the_budget_is_named():
    with pytest.raises(dsx.ConfigError, match=r"By default schedule.always has what may be new: head\.0\.weight"):
        dsx.set_schedule(Regressor(), IMPORTANCE | {"fraction": 0.05})


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        (BADAM, ["embed.weight", "kinds.weight", "norm.weight"]),
        (BADAM | {"always": ["head", "norm", "kinds", "embed[3:]"]}, ["embed.weight[0:3]"]),
        ({"type": "lisa", "blocks": ["layers", "norm"], "layers": 1, "weights": [1, 0]}, ["norm.weight"]),
        ({"type": "stages", "stages": [{"step": 0, "trainable": ["*", "!kinds"]}]}, ["kinds.weight"]),
        (lambda step: ["head"], []),
    ],
)
def test_what_never_trains(settings, names):
    model = Regressor()
    model.norm.bias.requires_grad_(False)
    flags = RecordedSelection(model)
    schedule = bind(parse_schedule(settings), model, flags.catalog, flags.read())
    assert labels(subtract(flags.read(), schedule.reach())) == names


def test_plan_shows_the_head(tmp_path, capsys):
    config = llama_classifier().config
    config.architectures = ["LlamaForSequenceClassification"]
    config.save_pretrained(tmp_path)
    (path := tmp_path / "ds.json").write_text(json.dumps(make_config({"schedule": BADAM})))
    assert main(["plan", str(tmp_path), "--config", str(path), "--world-size", "2", "--json"]) == 0
    last = json.loads(capsys.readouterr().out)["selections"][-1]
    assert (last["name"], last["parameters"]) == ("always", ["score.weight"])


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_a_head_trains_as_in_pytorch():
    twin = Twin(["*"], make=Regressor, block={"schedule": BADAM})
    for layer in (0, 0, 1):
        twin.reference.select([f"layers.{layer}", "head"], twin.on_freeze)
        twin.train()


def step(engine, seed=0):
    tokens = (collate(samples("llama", 2), device())["input_ids"] + seed + 5) % engine.module.config.vocab_size
    tokens[:, 1] = engine.module.config.vocab_size - 1
    engine.backward(engine(input_ids=tokens, labels=tokens, use_cache=False).loss)
    engine.step()


def rows_outside_layers(engine):
    return {tensor.name: tensor.rows for tensor in dsx.summary(engine).trainable if ".layers." not in tensor.name}


RESIZES = {"ours": dsx.hf.resize_token_embeddings, "theirs": lambda model, size: model.resize_token_embeddings(size)}
NEW_ROWS = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], ((VOCABULARY, VOCABULARY + 3),))


@pytest.mark.every_stage
@pytest.mark.ranks(2)
@pytest.mark.parametrize("running", [False, True], ids=["before initialize", "in a run"])
@pytest.mark.parametrize("resize", RESIZES)
def test_added_rows_train_and_resume(resize, running, tmp_path):
    model, config = build(FAMILIES["llama"]), make_config({"schedule": IMPORTANCE if running else BADAM})
    if running:
        step(engine := initialize(model, config))
    for size in (VOCABULARY + 1, VOCABULARY + 3):
        RESIZES[resize](model, size)
    if not running:
        engine = initialize(model, config)
    start = weights(model)
    step(engine)
    assert rows_outside_layers(engine) == NEW_ROWS
    engine.save_checkpoint(tmp_path)
    # This model has the new size from the start, as one that is loaded from the run's own folder has.
    resumed = initialize(build(lambda: tf.LlamaForCausalLM(model.config)), config)
    resumed.load_checkpoint(tmp_path)
    for seed in (1, 2):
        step(engine, seed)
        step(resumed, seed)
    end = weights(model)
    torch.testing.assert_close(weights(resumed.module), end, atol=0, rtol=0)
    for name in NEW_ROWS:
        assert (end[name] != start[name]).any(1).nonzero().flatten().tolist() == [*range(VOCABULARY, VOCABULARY + 3)]


def with_adafactor(model, schedule):
    config = make_config({"schedule": schedule}, zero_allow_untested_optimizer=True)
    return initialize(model, config, tf.Adafactor(model.parameters(), lr=1e-3, relative_step=False))


@pytest.mark.ranks(2)
def test_an_optimizer_that_needs_whole_tensors_trains_only_the_new_rows_too(tmp_path):
    (model := build(FAMILIES["llama"])).resize_token_embeddings(VOCABULARY + 3)
    step(engine := with_adafactor(model, BADAM))
    assert rows_outside_layers(engine) == NEW_ROWS
    engine.save_checkpoint(tmp_path)
    resumed = with_adafactor(build(lambda: tf.LlamaForCausalLM(model.config)), BADAM)
    resumed.load_checkpoint(tmp_path)
    for seed in (1, 2):
        step(engine, seed)
        step(resumed, seed)
    torch.testing.assert_close(weights(resumed.module), weights(model), atol=0, rtol=0)


@pytest.mark.ranks(1)
def test_no_matrix_is_cut_for_an_optimizer_that_needs_whole_tensors():
    model = build(FAMILIES["llama"])
    largest = max(param.numel() for param in model.model.layers.parameters())
    with our_warnings() as messages:
        step(with_adafactor(model, IMPORTANCE | {"fraction": (largest - 1) / model.num_parameters()}))
    assert any("will never train" in message for message in messages)


def test_a_resize_before_the_import_shows_in_the_config(tmp_path):
    FAMILIES["gpt2"]().save_pretrained(tmp_path)
    model = tf.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert always(model) == []
    resize = type(model).resize_token_embeddings
    getattr(resize, "__wrapped__", resize)(model, VOCABULARY + 2)
    assert always(model) == [f"transformer.wte.weight[{VOCABULARY}:{VOCABULARY + 2}]"]


@pytest.mark.ranks(1)
def test_a_model_with_its_own_resize_is_sent_to_ours_in_a_run():
    class Own(tf.LlamaForCausalLM):
        def resize_token_embeddings(self, size):
            return super().resize_token_embeddings(size)

    engine = initialize(Own(FAMILIES["llama"]().config), make_config({"schedule": BADAM}))
    with pytest.raises(dsx.UnsupportedError, match=r"deepspeed_ext\.hf\.resize_token_embeddings"):
        engine.module.resize_token_embeddings(VOCABULARY + 3)
    dsx.hf.resize_token_embeddings(engine, VOCABULARY + 3)
    step(engine)
    assert rows_outside_layers(engine) == NEW_ROWS


@pytest.mark.every_stage
@pytest.mark.ranks(2)
@pytest.mark.parametrize("settings", [BADAM, IMPORTANCE], ids=["badam", "importance"])
def test_a_run_that_left_its_head_frozen_resumes_and_trains_it(settings, tmp_path):
    train_step(earlier := initialize(build(Regressor), make_config({"schedule": settings | {"always": []}})))
    earlier.save_checkpoint(tmp_path)
    engine = initialize(build(Regressor), make_config({"schedule": settings}))
    engine.load_checkpoint(tmp_path)
    before = weights(engine.module)
    train_step(engine, 1)
    moved = {name for name, weight in weights(engine.module).items() if not torch.equal(weight, before[name])}
    head = {name for name in before if name.startswith("head.")}
    assert head < moved and moved - head <= set(trainable_names(earlier))
