"""Use a config as a torch optimizer, and move runs to and from torch's own."""

from updaters.errors import require

require("torch", "torch")

# So that this module can stand in for torch.optim.
from torch.optim import lr_scheduler as lr_scheduler  # noqa: E402

from updaters.interop.torch import classes  # noqa: E402
from updaters.interop.torch.classes import *  # noqa: E402, F403
from updaters.interop.torch.convert import from_torch, to_torch  # noqa: E402
from updaters.interop.torch.optimizer import Optimizer  # noqa: E402

__all__ = ["Optimizer", "from_torch", "to_torch"]
__all__ += classes.__all__
