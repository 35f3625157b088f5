"""Traces of torch's profiler, at the steps and under the names that torchtitan uses."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import ProfilerAction

from torch_5d.recipe.keys import Profiling


@contextlib.contextmanager
def profiled(
    keys: Profiling, folder: Path | None, steps: range, warn: Callable[[str], None]
) -> Iterator[Callable[[], None]]:
    """Gives what to call after each of `steps`."""
    if folder is None:
        yield lambda: None
        return

    def write(profile: torch.profiler.profile) -> None:
        step = steps.start + profile.step_num - 1
        try:
            (inside := folder / f"iteration_{step}").mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(str(inside / f"rank{dist.get_rank()}_trace.json"))
        except (OSError, RuntimeError) as error:
            warn(f"The trace of step {step} could not be written: {error}.")

    with torch.profiler.profile(
        schedule=lambda done: action_at(steps.start + done, steps.stop - 1, keys),
        on_trace_ready=write,
        record_shapes=True,
    ) as profile:
        yield profile.step


def action_at(step: int, last: int, keys: Profiling) -> ProfilerAction:
    """A trace ends with each step that `profile_freq` divides."""
    to_go = -step % keys.profile_freq
    if step + to_go > last or to_go >= keys.profiler_active + keys.profiler_warmup:
        return ProfilerAction.NONE
    if to_go >= keys.profiler_active:
        return ProfilerAction.WARMUP
    return ProfilerAction.RECORD if to_go else ProfilerAction.RECORD_AND_SAVE
