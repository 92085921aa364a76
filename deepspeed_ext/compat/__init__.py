"""DeepSpeed's private names, behind typed functions and protocols. There is a file for each of DeepSpeed's objects.

Apart from the optimizer subclasses, only this folder imports from ``deepspeed.runtime`` or names an attribute that
DeepSpeed does not document. It hides the differences between the supported releases: by testing for a name that has
come or gone, and by ``is_before`` where one name behaves differently. The constants name the functions that
``integrations/table.py`` wraps, and a protocol called ``*Internals`` is for this folder alone.

DeepSpeed is imported inside the functions. Reading a checkpoint therefore does not import it, and the wrappers, which
are installed in the middle of DeepSpeed's own import, can use this folder.
"""

# ruff: noqa: F403
from .accelerator import *
from .config import *
from .engine import *
from .loss_scaler import *
from .muon import *
from .optimizer import *
from .parameter import *
from .parameter_offload import *
from .releases import *
from .stage3_optimizer import *
from .zero_init import *
