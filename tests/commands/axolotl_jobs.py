"""Several jobs in one process, as far as the plugin takes part in them."""

import os
import unittest
from types import SimpleNamespace

import transformers
from axolotl.utils.dict import DictDefault

from deepspeed_ext import ConfigError
from deepspeed_ext.axolotl import DeepSpeedExtPlugin


def begin(**settings):
    plugin, cfg = DeepSpeedExtPlugin(), DictDefault(settings)
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    state = SimpleNamespace(deepspeed_plugin=SimpleNamespace(deepspeed_config={}))
    trainer = SimpleNamespace(is_deepspeed_enabled=True, accelerator=SimpleNamespace(state=state), model=model)
    plugin.register(cfg)
    plugin.post_model_load(cfg, model)
    plugin.post_trainer_create(cfg, trainer)
    return lambda: plugin.post_train(cfg, model)


for always, message in [(["lm_head"], "would override"), ([], "lm_head.weight, which the schedule would never train")]:
    with unittest.TestCase().assertRaisesRegex(ConfigError, message):
        block = {"schedule": {"type": "badam", "always": always}}
        begin(deepspeed_ext=block, unfrozen_parameters=["model.layers", "lm_head.weight[4:]"])
with unittest.TestCase().assertRaisesRegex(ConfigError, "layernorm.weight.*which the schedule would never train"):
    begin(deepspeed_ext={"schedule": {"type": "importance"}}, unfrozen_parameters=["model.layers"])
end = begin()
assert os.environ["DEEPSPEED_EXT_BLOCK"] == "{}"
end()
assert "DEEPSPEED_EXT_BLOCK" not in os.environ
