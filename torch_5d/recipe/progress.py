"""How far a run has come."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any

from torch_5d.recipe.errors import InputError

KEY = "train"  # In a checkpoint's `extra`.
_PARTS = {"train_state": ("step", "rows"), "lr_scheduler": ("rate_step",), "dataloader": ("data", "loss")}


@dataclass
class Progress:
    step: int = 0
    rate_step: int = 0  # The rate's own count, which may be started anew.
    rows: int = 0  # Trained on so far.
    data: dict[str, Any] | None = None  # The stream's state.
    loss: float | None = None  # A moving average over the sound steps.

    def advance(self, rows: int, data: dict[str, Any] | None) -> None:
        self.step += 1
        self.rate_step += 1
        self.rows += rows
        self.data = data

    def is_sound(self, loss: float) -> bool:
        """Whether weights that give this loss have not diverged. A wrong no only keeps a checkpoint more."""
        return math.isfinite(loss) and (self.loss is None or loss <= 1.25 * self.loss + 0.5)

    def average(self, loss: float) -> None:
        self.loss = loss if self.loss is None else 0.9 * self.loss + 0.1 * loss

    def as_extra(self) -> dict[str, Any]:
        return {KEY: asdict(self)}

    @classmethod
    def from_stored(cls, stored: Any, excluded: tuple[str, ...], where: object) -> "Progress":
        left_out = {name for part in excluded for name in _PARTS.get(part, ())}
        names = {field.name for field in fields(cls)} - left_out
        stored = stored if isinstance(stored, dict) else {}
        if names - {"loss"} - stored.keys():
            raise InputError(
                f"{where} has no step and no place in the data: torch-5d train did not write it. To start "
                "from its weights, name it in checkpoint.initial_load_path, outside the run's own folder."
            )
        return cls(**{name: stored[name] for name in names & stored.keys()})
