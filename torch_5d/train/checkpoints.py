"""A run's checkpoints: which to go on from, when to save, and which to keep."""

from pathlib import Path
from typing import Any

from torch_5d.train.progress import Progress


class Checkpoints:
    saves = writing = False
    newest: Path | None = None

    def __init__(self, *args: Any) -> None: ...

    def resume(self) -> Progress:
        return Progress()

    def settle(self) -> None: ...

    def finish(self) -> None: ...
