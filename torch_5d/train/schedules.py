"""Each step's learning rate and batch size."""

import math

from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import LRScheduler, Torch5D

_DECAYS = {
    "linear": lambda done: 1 - done,
    "sqrt": lambda done: 1 - math.sqrt(done),
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def rate_factor(step: int, steps: int, schedule: LRScheduler) -> float:
    """The share of the peak rate at `step`, from 1. The floor is reached one step after the last."""
    total = schedule.total_steps or steps
    warmup = min(schedule.warmup_steps, total)
    if step <= warmup:
        return step / warmup
    decay = total - warmup
    if schedule.decay_ratio is not None:
        decay = min(decay, round(total * schedule.decay_ratio))
    done = min(max((step - 1 - (total - decay)) / decay, 0), 1) if decay else 0
    return schedule.min_lr_factor + (1 - schedule.min_lr_factor) * _DECAYS[schedule.decay_type](done)


def rows_at(step: int, rows: int, keys: Torch5D) -> int:
    """They rise in equal increments. Steps count from 1, and the first after the warm-up has all `rows`."""
    start, steps = keys.batch_warmup_start, keys.batch_warmup_steps
    if start is None or step > steps:
        return rows
    increment = keys.batch_warmup_increment or start
    increments = -((start - rows) // increment)
    return start + increment * (increments * (step - 1) // steps)


def last_step(step: int, left: int, rows: int, keys: Torch5D) -> int:
    """The one that takes the last of the rows that are `left` after `step`. Full steps have `rows`."""
    while left > 0 and step < keys.batch_warmup_steps:
        step, left = step + 1, left - rows_at(step + 1, rows, keys)
    return step + max(math.ceil(left / rows), 0)


def check_warmup(rows: int, keys: Torch5D) -> None:
    start = keys.batch_warmup_start
    if keys.batch_warmup_steps and start is None:
        raise InputError("torch_5d.batch_warmup_steps needs batch_warmup_start, the rows of the first step.")
    if keys.batch_warmup_steps and start is not None and start > rows:
        raise InputError(
            f"torch_5d.batch_warmup_start = {start} is more than the global batch of {rows} rows. "
            "Lower it, or raise training.global_batch_size."
        )
