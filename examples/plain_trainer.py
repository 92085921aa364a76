"""An ordinary Trainer script that knows nothing of deepspeed_ext. What trains, and when, is up to the JSON file:

torchrun --nproc-per-node 2 -m deepspeed_ext.cli run examples/plain_trainer.py examples/configs/lisa.json
"""

import argparse

import torch
from common import MODEL, python_reference, split_text
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("config", help="a DeepSpeed JSON file")
parser.add_argument("--model", default=MODEL)
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--output", default="output/trainer")
options = parser.parse_args()

arguments = TrainingArguments(
    output_dir=options.output,
    deepspeed=options.config,
    use_cpu=not torch.cuda.is_available(),
    max_steps=options.steps,
    learning_rate=5e-4,
    weight_decay=0.01,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=2,
    eval_strategy="steps",
    eval_steps=options.steps,
    eval_on_start=True,
    save_total_limit=1,
    report_to=[],
)
training, held_out = split_text(AutoTokenizer.from_pretrained(options.model), python_reference(), 128, held_out=4)
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
    arguments,
    train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in training],
    eval_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in held_out],
)
trainer.train()
