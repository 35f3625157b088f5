"""Errors that only some ranks can see, raised on all of them so that none is left waiting."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist


class RankError(RuntimeError):
    """A rank has died, is stuck, or holds a damaged copy of a weight. The job cannot go on."""


def has_peers() -> bool:
    """Whether there are other ranks, and real ones."""
    return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"


def describe_ranks(ranks: Iterable[int], most: int = 6) -> str:
    """As "rank 3" or "ranks 0-3, 8", with at most `most` runs spelt out."""
    runs: list[list[int]] = []
    for rank in (ranks := sorted(set(ranks))):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    shown = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    more = sum(map(len, runs[most:]))
    return f"rank{'s' * (len(ranks) > 1)} {shown}" + (f" and {more} more" if more else "")


def raise_on_all_ranks(fault: Exception | None, kind: type[Exception] = ValueError) -> None:
    """Raises the lowest rank's fault, if there is any. All ranks call it."""
    texts: list[Any] = [fault and str(fault)] * dist.get_world_size()
    if dist.get_backend() != "fake":
        dist.all_gather_object(texts, texts[0])
    for rank, text in enumerate(texts):
        if text is not None:
            raise kind(text if texts.count(text) == len(texts) else f"On rank {rank}: {text}") from fault
