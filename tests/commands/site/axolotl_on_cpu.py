"""axolotl has no key for Trainer's use_cpu, without which Trainer takes two CPU ranks for two separate jobs."""

from axolotl.integrations.base import BasePlugin


class Plugin(BasePlugin):
    def get_training_args(self, cfg):
        return {"use_cpu": True}
