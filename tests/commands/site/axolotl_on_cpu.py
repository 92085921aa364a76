"""With several ranks, axolotl loads the model onto the GPU of each. No key of its YAML changes that."""

from axolotl.integrations.base import BasePlugin


class Plugin(BasePlugin):
    def load_datasets(self, cfg, preprocess=False):
        """The last hook before the device map is read. Returning nothing leaves the data to axolotl."""
        cfg.device_map = "cpu"
