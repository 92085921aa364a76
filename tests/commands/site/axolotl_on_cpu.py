"""With several ranks, axolotl loads the model onto the GPU of each. No key of its YAML changes that."""

import torch
from axolotl.integrations.base import BasePlugin

# It also asks this without looking for a GPU first, which a CUDA build of torch answers with an error.
torch.cuda.can_device_access_peer = lambda *_: True


class Plugin(BasePlugin):
    def load_datasets(self, cfg, preprocess=False):
        """The last hook before the device map is read. Returning nothing leaves the data to axolotl."""
        cfg.device_map = "cpu"
