"""Adapters on a 4-bit base rotate as in unsharded PyTorch, and resume to the same bits. usage: qlora.py STAGE"""

import sys

import deepspeed
import peft
import torch
import transformers
from torch.testing import assert_close

import deepspeed_ext as dsx

STEPS, STOP, LAYERS = 6, 3, 4
ADAMW = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}


def build():
    # ZeRO-3 shards every parameter, and needs the 4-bit values stored in the model's dtype for that.
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=torch.float32
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        "model", quantization_config=quantization, dtype=torch.float32, device_map="cpu"
    )
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def loss_of(model, step, rank):
    tokens = torch.randint(4, 40, (2, 8), generator=torch.Generator().manual_seed(2 * step + rank))
    return model(input_ids=tokens, labels=tokens).loss


def start():
    block = {"schedule": {"type": "badam", "every": 2, "order": "ascending"}}
    zero = {"stage": int(sys.argv[1]), "stage3_param_persistence_threshold": 0, "deepspeed_ext": block}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.0, "zero_optimization": zero}
    return deepspeed.initialize(
        model=build().train(), optimizer=lambda p: torch.optim.AdamW(p, **ADAMW), config=config
    )[0]


def train(engine):
    for step in range(engine.global_steps, STEPS):
        engine.backward(loss_of(engine, step, engine.global_rank))
        engine.step()
        if step + 1 == STOP:
            engine.save_checkpoint("checkpoints", exclude_frozen_parameters=True)
    return weights(engine.module)


def weights(model):
    with deepspeed.zero.GatheredParameters(model.parameters()):
        return {name: param.data.clone() for name, param in model.named_parameters()}


def reference():
    model = build().train()
    for step in range(STEPS):
        if step % 2 == 0:
            block = [p for name, p in model.named_parameters() if "lora_" in name and f".layers.{step // 2}." in name]
            optimizer = torch.optim.AdamW(block, **ADAMW)
        model.zero_grad()
        (sum(loss_of(model, step, rank) for rank in range(2)) / 2).backward()
        optimizer.step()
    return weights(model)


expected, unbroken, engine = reference(), train(start()), start()
engine.load_checkpoint("checkpoints")
assert engine.global_steps == STOP and all("lora_" in tensor.name for tensor in dsx.summary(engine).trainable)
resumed, initial = train(engine), weights(build())
for name, weight in unbroken.items():
    assert torch.equal(weight.view(torch.int32), resumed[name].view(torch.int32)), name
    if "lora_" in name and f".layers.{LAYERS - 1}." not in name:
        assert not torch.equal(weight, initial[name]), name
        assert_close(weight, expected[name], atol=1e-5, rtol=0)
    else:
        assert torch.equal(weight.view(torch.int32), initial[name].view(torch.int32)), name
print("QLoRA agrees")
