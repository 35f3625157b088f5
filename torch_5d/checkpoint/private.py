"""Private torch names."""

from typing import Any

from torch import nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver


# The public `save` and `load` warn whenever they run without a group, and a thread cannot silence that.
def save_alone(writer: Any, planner: Any) -> None:
    """This rank's part of `torch.distributed.checkpoint.save`, with no collective."""
    state_dict_saver._save_state_dict({}, writer, no_dist=True, planner=planner, use_collectives=False)


def load_alone(reader: Any, planner: Any) -> None:
    state_dict_loader._load_state_dict({}, reader, no_dist=True, planner=planner)


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)
