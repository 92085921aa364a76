"""Tiny mixtures of experts, and their training in plain PyTorch."""

import torch
import transformers as tf
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.engines import device
from tests.support.models import seeded

VOCABULARY, EXPERTS = 31, 6
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
    "use_cache": False,
}
_DEEPSEEK = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 2, "qk_nope_head_dim": 2, "v_head_dim": 4}


class Mixture(nn.Module):
    """Calls only the experts that have tokens, so ranks run different modules."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, EXPERTS)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 8)) for _ in range(EXPERTS))
        self.shared_experts = nn.Linear(8, 8)

    def forward(self, hidden):
        flat = hidden.flatten(0, 1)
        weights, chosen = self.gate(flat).softmax(-1).max(-1)
        result = self.shared_experts(flat)
        for index in chosen.unique().tolist():
            (tokens,) = torch.where(chosen == index)
            result = result.index_add(0, tokens, self.experts[index](flat[tokens]) * weights[tokens, None])
        return result.view_as(hidden)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(8), Mixture()

    def forward(self, hidden):
        return hidden + self.mlp(self.norm(hidden))


class Listed(nn.Module):
    """Equal tokens have equal states here, so padding looks like some of the real tokens."""

    reentrant = None

    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCABULARY, 8), nn.ModuleList(Layer() for _ in range(2))
        self.head = nn.Linear(8, VOCABULARY)

    def gradient_checkpointing_enable(self, options):
        self.reentrant = options["use_reentrant"]

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.embed(input_ids)
        for layer in self.layers:
            hidden = (
                layer(hidden) if self.reentrant is None else checkpoint(layer, hidden, use_reentrant=self.reentrant)
            )
        return {"loss": nn.functional.cross_entropy(self.head(hidden).flatten(0, 1).float(), labels.flatten())}


MIXTURES = {
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**_DECODER, num_local_experts=EXPERTS)),
    "qwen": lambda: tf.Qwen2MoeForCausalLM(
        tf.Qwen2MoeConfig(**_DECODER, num_experts=EXPERTS, moe_intermediate_size=4, shared_expert_intermediate_size=4)
    ),
    "deepseek": lambda: tf.DeepseekV3ForCausalLM(
        tf.DeepseekV3Config(
            **_DECODER
            | _DEEPSEEK
            | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
            n_routed_experts=EXPERTS,
            moe_intermediate_size=4,
        )
    ),
    # The grouped kernel refuses this width, so it runs its experts one at a time.
    "gpt-oss": lambda: tf.GptOssForCausalLM(
        tf.GptOssConfig(
            **_DECODER | {"intermediate_size": 5}, num_local_experts=EXPERTS, head_dim=4, experts_implementation="eager"
        )
    ),
    "listed": Listed,
}


def batch(step, number):
    """Two sequences, of which one is half padding. The pad token is also a real one."""
    tokens = torch.randint(4, (2, 6), generator=seeded(step, number)) + 4 * number
    mask = torch.ones_like(tokens)
    tokens[1, 3:], mask[1, 3:] = 4 * number, 0
    inputs = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    return {key: value.to(device()) for key, value in inputs.items()}


def routed_by(model, inputs):
    """Each layer's real tokens for each expert, from what its router returns."""
    counts, real = {}, inputs["attention_mask"].flatten().bool()

    def note(path, output):
        chosen = output.argmax(-1) if torch.is_tensor(output) else next(o for o in output if not o.is_floating_point())
        counts[f"{path.rpartition('.')[0]}.experts"] = chosen[real].flatten().cpu().bincount(minlength=EXPERTS)

    routers = [(path, module) for path, module in model.named_modules() if path.endswith((".gate", ".router"))]
    hooks = [router.register_forward_hook(lambda _, __, out, path=path: note(path, out)) for path, router in routers]
    loss = model(**inputs)["loss"]
    for hook in hooks:
        hook.remove()
    return loss, counts
