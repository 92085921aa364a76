"""A Trainer job that does not know the package. usage: trainer.py OUTPUT [CHECKPOINT]"""

import sys

import torch
import transformers

output, *checkpoint = sys.argv[1:]
args = transformers.TrainingArguments(
    output, use_cpu=True, deepspeed="ds.json", max_steps=6, save_steps=1, learning_rate=0.01, report_to="none"
)
model = transformers.AutoModelForCausalLM.from_pretrained("model")
tokens = torch.randint(4, 40, (128, 8), generator=torch.Generator().manual_seed(0))
trainer = transformers.Trainer(model, args, train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokens])
trainer.train(*checkpoint)
trainer.save_model()
