"""Tiny transformers models of each family, with data for them."""

import torch
import transformers as tf

from tests.support.models import seeded

VOCABULARY = 31
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.3,
    "use_cache": False,
}
_TOWER = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 2, "num_attention_heads": 2}
_NO_SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}


class TwoTowers(tf.CLIPModel):
    def forward(self, input_ids, pixel_values):
        # A loss of each sample alone, since a contrastive one would depend on how a batch is split over ranks.
        output = super().forward(input_ids=input_ids, pixel_values=pixel_values)
        return {"loss": (output.logits_per_text.diagonal() / 10 - 1).square().mean()}


FAMILIES = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**_DECODER)),
    "gpt2": lambda: tf.GPT2LMHeadModel(
        tf.GPT2Config(
            vocab_size=VOCABULARY,
            n_embd=8,
            n_layer=3,
            n_head=2,
            n_positions=16,
            resid_pdrop=0.0,
            embd_pdrop=0.0,
            attn_pdrop=0.0,
            use_cache=False,
            **_NO_SPECIAL_TOKENS,
        )
    ),
    "t5": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(
            vocab_size=VOCABULARY,
            d_model=8,
            d_kv=4,
            d_ff=10,
            num_layers=2,
            num_heads=2,
            relative_attention_num_buckets=8,
            dropout_rate=0.0,
            decoder_start_token_id=0,
            use_cache=False,
        )
    ),
    "moe": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**_DECODER, num_local_experts=4, num_experts_per_tok=2)),
    "two towers": lambda: TwoTowers(
        tf.CLIPConfig(
            text_config={**_TOWER, **_NO_SPECIAL_TOKENS, "vocab_size": VOCABULARY, "max_position_embeddings": 8},
            vision_config={**_TOWER, "image_size": 4, "patch_size": 2},
            projection_dim=4,
        )
    ),
}


def samples(family, count):
    tokens = torch.randint(3, VOCABULARY, (count, 6), generator=seeded(count))
    if family == "two towers":
        images = torch.randn(count, 3, 4, 4, generator=seeded(count))
        return [{"input_ids": ids, "pixel_values": image} for ids, image in zip(tokens, images, strict=True)]
    return [{"input_ids": ids, "labels": ids} for ids in tokens]


def collate(batch, device="cpu"):
    return {key: torch.stack([sample[key] for sample in batch]).to(device) for key in batch[0]}
