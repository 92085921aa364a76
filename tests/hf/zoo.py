"""Tiny transformers models, and the comparison of a sharded one with its plain counterpart."""

import contextlib
from collections import defaultdict

import torch
import torch.distributed as dist
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

import deepspeed_ext as dsx
from tests.support import ranks
from tests.support.engines import assert_same_bits, device, make_config, weights

# A prime, so that shards are padded and their edges cut rows.
VOCABULARY = 37

_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LAYERS = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = {**_TOKENS, **_LAYERS, "num_key_value_heads": 2}
_TWO_STACKS = {
    **_TOKENS,
    "d_model": 8,
    "max_position_embeddings": 16,
    "decoder_start_token_id": 0,
    **{f"{stack}_{key}": 1 for stack in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")},
}
_MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "gpt2": ("GPT2LMHeadModel", {**_TOKENS, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16}),
    "t5": (
        "T5ForConditionalGeneration",
        {**_TOKENS, "d_model": 8, "d_kv": 4, "d_ff": 10, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    ),
    "bert": ("BertForMaskedLM", {**_TOKENS, **_LAYERS, "max_position_embeddings": 16}),
    "moe": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 3, "num_experts_per_tok": 2}),
    "phi": ("PhiForCausalLM", _DECODER),  # an untied head with a bias
    "bart": ("BartForConditionalGeneration", _TWO_STACKS),  # a buffer follows the vocabulary
    "marian": ("MarianMTModel", _TWO_STACKS),  # a resize of its own
    "mobilebert": (  # the vocabulary also runs along the columns of a tensor
        "MobileBertForMaskedLM",
        {**_TOKENS, **_LAYERS, "embedding_size": 4, "intra_bottleneck_size": 4, "num_feedforward_networks": 1},
    ),
}
FAMILIES = ["llama", "gpt2", "t5", "bert", "moe"]
ALL = list(_MODELS)


def class_of(family):
    return getattr(tf, _MODELS[family][0])


def build(family, **options):
    """No two tensors are alike, so that a mix-up shows."""
    torch.manual_seed(0)
    model = class_of(family)(class_of(family).config_class(**{**_MODELS[family][1], **options}))
    with torch.no_grad():
        for tensor in model.state_dict(keep_vars=True).values():
            tensor.add_(0.05 * torch.randn_like(tensor))
    return model.eval()


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "new", metadata={"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


@contextlib.contextmanager
def zero3(config=None):
    """As after ``TrainingArguments(deepspeed=config)``."""
    alive = HfDeepSpeedConfig(config or make_config())
    try:
        yield alive
    finally:
        unset_hf_deepspeed_config()


def load_both(cls, folder, config=None, **options):
    """The sharded model and the plain one."""
    with zero3(config):
        model = dsx.hf.from_pretrained(cls, folder, **options)
    return model, cls.from_pretrained(folder, **options).to(device())


def seed_by_rank():
    torch.manual_seed(100 + dist.get_rank())


def seed_as_rank_0():
    torch.manual_seed(100)


def batch(vocabulary=VOCABULARY, seed=0):
    tokens = torch.randint(3, vocabulary, (2, 6), generator=torch.Generator().manual_seed(seed))
    tokens[0, 1] = vocabulary - 1
    return {"input_ids": tokens.to(device()), "labels": tokens.to(device())}


def ties(named_tensors):
    names = defaultdict(list)
    for name, tensor in named_tensors:
        names[tensor].append(name)
    return sorted(sorted(group) for group in names.values())


def flags(model):
    return {name: param.requires_grad for name, param in model.named_parameters()}


def sizes(model):
    keys = ("num_embeddings", "padding_idx", "out_features", "vocab_size")
    return {
        name: [vars(module).get(key) for key in keys] for name, module in model.named_modules(remove_duplicate=False)
    }


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].shape == tensor.shape, name
        assert_same_bits(actual[name].cpu().contiguous(), tensor.detach().cpu().contiguous(), name)


def assert_sharded_copy(model, plain):
    """Same weights, buffers, ties, flags, sizes and config; and no rank holds more than its share."""
    assert_same_tensors(weights(model), dict(plain.named_parameters()))
    assert_same_tensors(dict(model.named_buffers()), dict(plain.named_buffers()))
    assert ties(model.named_parameters(remove_duplicate=False)) == ties(plain.named_parameters(remove_duplicate=False))
    assert flags(model) == flags(plain)
    assert sizes(model) == sizes(plain)
    assert model.config.to_dict() == plain.config.to_dict()
    for name, param in model.named_parameters() if ranks.stage == 3 else ():
        share = -(-param.ds_numel // dist.get_world_size())
        assert (param.numel(), param.ds_tensor.untyped_storage().nbytes()) == (0, share * param.element_size()), name


def assert_same_logits(engine, plain, inputs):
    with torch.no_grad():
        torch.testing.assert_close(engine(**inputs).logits, plain(**inputs).logits, atol=1e-6, rtol=1e-5)
