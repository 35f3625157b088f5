"""How far a run has come: all that a checkpoint holds beside the model and the optimizer."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from torch_5d.train.errors import InputError

_KEY = "train"  # In a checkpoint's `extra`.
_PARTS = {"train_state": ("step", "rows"), "lr_scheduler": ("rate_step",), "dataloader": ("data",)}


@dataclass
class Progress:
    step: int = 0
    rate_step: int = 0  # The rate's own count, which may be started anew.
    rows: int = 0  # Trained on so far.
    data: dict[str, Any] | None = None  # The stream's state.

    def advance(self, rows: int, data: dict[str, Any] | None) -> None:
        self.step += 1
        self.rate_step += 1
        self.rows += rows
        self.data = data

    def as_extra(self) -> dict[str, Any]:
        return {_KEY: asdict(self)}

    @classmethod
    def from_extra(cls, extra: Any, excluded: tuple[str, ...], where: object) -> "Progress":
        stored = extra.get(_KEY) if isinstance(extra, dict) else None
        left_out = {name for part in excluded for name in _PARTS.get(part, ())}
        names = [field.name for field in fields(cls) if field.name not in left_out]
        if names and not (isinstance(stored, dict) and stored.keys() >= set(names)):
            raise InputError(
                f"{where} has no step and no place in the data: torch-5d train did not write it. To start "
                "from its weights, name it in checkpoint.initial_load_path, outside the run's own folder."
            )
        return cls(**{name: extra[_KEY][name] for name in names})
