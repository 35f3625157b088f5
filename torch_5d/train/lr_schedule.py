"""The learning rate: a linear warm-up, a plateau and a decay."""

import math

from torch_5d.recipe.keys import LRScheduler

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
