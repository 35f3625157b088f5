"""What saving, loading and exporting raise."""

from collections.abc import Sequence


class CheckpointError(RuntimeError):
    """A checkpoint or an export cannot be written, or cannot be read into this model."""


class DamageError(CheckpointError):
    """The files are not those that were saved. An earlier checkpoint may serve instead."""

    @staticmethod
    def of(what: str) -> "DamageError":
        return DamageError(f"The checkpoint is damaged: {what}. Copy it again, or use an earlier one.")


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
