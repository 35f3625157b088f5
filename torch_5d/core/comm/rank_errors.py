"""Errors that only some ranks can see, raised on all of them so that none is left waiting.

A rank's error travels as a `Fault`, and `first_fault` picks the one that every rank raises. Only the carrier
varies: the default group here, the job's store where ranks may not even agree on their groups
(`consistency`), and a gloo backend of its own for a save in the background (`checkpoint/coordinator`).
"""

import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from torch_5d.core.comm.waits import Wait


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


class Fault(NamedTuple):
    """An error, in a form that JSON can hold."""

    kind: str  # The name of its class if that is one of ours, and else ValueError's.
    text: str
    located: bool = False  # Whether the text itself says where it happened.

    @classmethod
    def of(cls, error: Exception, located: bool = False) -> "Fault":
        kind = type(error) if type(error).__module__.startswith("torch_5d.") else ValueError
        return cls(f"{kind.__module__}:{kind.__qualname__}", str(error), located)

    def throw(self, own: Exception | None) -> NoReturn:
        """On a rank whose `own` error says the same, raises that, with its traceback."""
        kind = pkgutil.resolve_name(self.kind)
        if own is not None and str(own) == self.text and type(own) is kind:
            raise own
        raise kind(self.text) from own


def first_fault(faults: Mapping[int, Fault | None]) -> Fault | None:
    """The lowest rank's fault. Its text names the ranks that have it, unless all do."""
    first = next((fault for _, fault in sorted(faults.items()) if fault), None)
    ranks = [rank for rank, fault in faults.items() if fault == first]
    if first is None or first.located or len(ranks) == len(faults):
        return first
    return first._replace(text=f"On {describe_ranks(ranks)}: {first.text}", located=True)


def raise_on_all_ranks(error: Exception | None, located: bool = False) -> None:
    """Raises the lowest rank's error, if any has one. All ranks call it, best once they know that one has."""
    faults: list[Any] = [error and Fault.of(error, located)]
    if has_peers():
        faults *= dist.get_world_size()
        dist.all_gather_object(faults, faults[0])
    if fault := first_fault(dict(enumerate(faults))):
        fault.throw(error)


def any_failed(
    error: Exception | None, device: torch.device, numbers: Sequence[int] = ()
) -> tuple[bool, list[int]]:
    """Whether any rank has an error, and the largest of each number, in one small collective."""
    largest = [int(error is not None), *numbers]
    if has_peers():
        own = torch.tensor(largest, device=device)
        with Wait("all-reduce", dist.group.WORLD):
            dist.all_reduce(own, dist.ReduceOp.MAX)
        largest = own.tolist()
    return bool(largest[0]), largest[1:]
