"""The rows of each step: a linear rise in equal increments, and then the global batch."""

from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Torch5D


def rows_at(step: int, rows: int, keys: Torch5D) -> int:
    """Steps count from 1. The first after the warm-up has all `rows`."""
    start, steps = keys.batch_warmup_start, keys.batch_warmup_steps
    if start is None or step > steps:
        return rows
    increment = keys.batch_warmup_increment or start
    increments = -((start - rows) // increment)
    return start + increment * (increments * (step - 1) // steps)


def check_warmup(rows: int, keys: Torch5D) -> None:
    start = keys.batch_warmup_start
    if keys.batch_warmup_steps and start is None:
        raise InputError("torch_5d.batch_warmup_steps needs batch_warmup_start, the rows of the first step.")
    if keys.batch_warmup_steps and start is not None and start > rows:
        raise InputError(
            f"torch_5d.batch_warmup_start = {start} is more than the global batch of {rows} rows. "
            "Lower it, or raise training.global_batch_size."
        )
