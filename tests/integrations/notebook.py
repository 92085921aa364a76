"""The cells of a notebook, which ``test_single_process.py`` runs with an empty environment."""

import sys

import deepspeed
import torch
import transformers

import deepspeed_ext as dsx


def new_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


config = {"zero_optimization": {"stage": 3, "deepspeed_ext": {"schedule": {"type": "columns", "fraction": 0.2}}}}
tokens = torch.arange(8)

if sys.argv[1] == "trainer":
    arguments = transformers.TrainingArguments("output", deepspeed=config, max_steps=2, save_steps=2, report_to=[])
    trainer = transformers.Trainer(new_model(), arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 16)
    trainer.train()
    trainer.save_model("model")
else:
    model = new_model()
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    for _ in range(2):
        engine.backward(engine(input_ids=tokens[None].to(engine.device), labels=tokens[None].to(engine.device)).loss)
        engine.step()
    engine.save_checkpoint("output/checkpoint-2")
    dsx.hf.save_pretrained(model, "model")
