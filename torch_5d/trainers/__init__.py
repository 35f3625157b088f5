"""transformers' `Trainer` and TRL's trainers, over a mesh. Each takes `mesh` and `plan`, and the plain model.

These subclasses override private methods, so the folder is written for the releases in `core/versions.py`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from torch_5d.core.versions import require

if TYPE_CHECKING:
    from torch_5d.trainers.grpo import GRPOTrainer
    from torch_5d.trainers.offline import DPOTrainer, RewardTrainer, SFTTrainer
    from torch_5d.trainers.trainer import Trainer

__all__ = ["DPOTrainer", "GRPOTrainer", "RewardTrainer", "SFTTrainer", "Trainer"]

_HOMES = {"Trainer": "trainer", "GRPOTrainer": "grpo"}


def __getattr__(name: str) -> Any:
    """`Trainer` needs no TRL."""
    if name not in __all__:
        raise AttributeError(f"module 'torch_5d.trainers' has no attribute {name!r}")
    for package in ("torch", "transformers", *(() if name == "Trainer" else ("trl",))):
        require(package)
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'offline')}"), name)


def __dir__() -> list[str]:
    return __all__
