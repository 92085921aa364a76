"""A folder with a tiny model, its data and configs, and the checks on what a framework has saved there."""

import json
import shutil

import torch
import transformers
import yaml
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from deepspeed_ext.checkpoint import read_state_dict
from tests.frameworks.support import assert_same_weights, moved
from tests.support.models import seeded

STEPS, STOP, LAYERS, VOCABULARY = 6, 3, 4, 40
COLUMNS = {"schedule": {"type": "columns", "fraction": 0.25}}
SHARES = {4 / 16, 9 / 32}
"""A quarter of the whole model is 28.5% of the layers' matrices, rounded down to columns."""
BADAM = {"schedule": {"type": "badam", "every": 2, "order": "descending"}}
"""The stop falls into the middle of its second interval."""

_AUTO = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


class Job:
    def __init__(self, folder):
        self.folder = folder
        self.tag = "checkpoint-"  # what comes before the step in a checkpoint's name
        self._save_model()
        words = torch.randint(4, VOCABULARY, (64, 8), generator=seeded(1)).tolist()
        lines = (json.dumps({"text": " ".join(f"w{word}" for word in sample)}) for sample in words)
        (folder / "data").mkdir()
        (folder / "data/train.jsonl").write_text("\n".join(lines))
        self.write_deepspeed_config(stage=3)

    def write(self, name, content):
        (self.folder / name).write_text(json.dumps(content) if name.endswith(".json") else yaml.safe_dump(content))
        return name

    def write_deepspeed_config(self, stage, **zero):
        zero |= {"stage": stage, "stage3_param_persistence_threshold": 0}
        zero["stage3_gather_16bit_weights_on_model_save"] = True
        self.write("ds.json", dict.fromkeys(_AUTO, "auto") | {"zero_optimization": zero})

    def weights(self, step, run="unbroken"):
        if step == 0:
            return load_file(self.folder / "model/model.safetensors")
        return read_state_dict(self.folder / run / f"{self.tag}{step}")

    def parts_trained(self):
        """For each step, the numbers of the layers that it changed, and the names of the other tensors."""
        states = [{name: own.float() for name, own in self.weights(step).items()} for step in range(STEPS + 1)]
        changes = map(moved, states[1:], states)
        return [{int(name.split(".")[2]) if ".layers." in name else name for name in names} for names in changes]

    def shares_of_columns(self):
        """For each matrix of the layers, the share of its columns that the run changed."""
        first, last = self.weights(0), self.weights(STEPS)
        matrices = [name for name in last if name.endswith("proj.weight")]
        return {(first[name] != last[name]).any(0).float().mean().item() for name in matrices}

    def train_stop_and_resume(self, train, final=""):
        """``train(output, checkpoint)`` runs the framework's command, which saves the model to ``output / final``."""
        train("unbroken", None)
        checkpoint = f"resumed/{self.tag}{STOP}"  # all that a job that was killed after this save would have left
        shutil.copytree(self.folder / f"unbroken/{self.tag}{STOP}", self.folder / checkpoint)
        train("resumed", checkpoint)
        saved = {int(path.name.removeprefix(self.tag)) for path in (self.folder / "resumed").glob(f"{self.tag}*")}
        assert saved == set(range(STOP, STEPS + 1))
        assert_same_weights(self.weights(STEPS, "resumed"), self.weights(STEPS))
        assert_same_weights(load_file(self.folder / "resumed" / final / "model.safetensors"), self.weights(STEPS))

    def _save_model(self):
        torch.manual_seed(0)
        special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2", "unk_token": "w3"}
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=LAYERS,
            num_attention_heads=2,
            pad_token_id=0,
        )
        model = transformers.LlamaForCausalLM(config)
        # A framework that trains in bf16 then leaves the frozen weights as they are.
        model.bfloat16().float().save_pretrained(self.folder / "model")
        words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w3"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(self.folder / "model")
