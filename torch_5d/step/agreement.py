"""Ranks agree on a call: that every batch is good, how many microbatches there are, and the loss.

The ranks of one stage agree before they start. Stages do not wait for each other, since a zero-bubble
schedule starts the next step on the first rank while the last still works. Instead the first stage's
shapes travel down the pipeline, a stage whose batch is bad or different plays along with blank rows,
and everyone hears of it with the loss, before any gradient is kept.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_5d.core import collectives
from torch_5d.core.collectives import Pending
from torch_5d.core.layout import even
from torch_5d.core.mesh import Axes
from torch_5d.core.together import raise_everywhere
from torch_5d.expert.visit import Tally
from torch_5d.step.batch import IGNORED, Rows, blank


@dataclass
class Agreed:
    microbatches: list[Rows]
    real: list[bool]  # false for blank ones
    tokens: int  # counted, in the global batch
    longest: int  # its largest position
    fault: Exception | None = None
    sent: list[Pending] = field(default_factory=list)


def agree(read: Callable[[], Rows | list[Rows]], most: int, least: int, axes: Axes) -> Agreed:
    """Cuts this rank's batch into `least` to `most` microbatches, as many as every other rank has."""
    fault: Exception | None = None
    try:
        given = read()
    except ValueError as error:
        given, fault = blank(1, 1), error
    listed = given if isinstance(given, list) else [given]
    checksum = hash(tuple(rows.checksum() for rows in listed))
    mine = [
        fault is not None,
        axes.data_rank,
        checksum,
        len(given) if isinstance(given, list) else 0,
        len(listed[0]),
        sum(int((rows.targets != IGNORED).sum()) for rows in listed),
        max(int(rows.positions.max()) if len(rows) else 0 for rows in listed),
    ]
    table = torch.tensor([mine], device=axes.device)
    everyone = (collectives.all_gather(table, 0, axes.stage.group) if axes.stage.size > 1 else table).tolist()
    bad, ranks, checksums, lists, rows, tokens, longest = zip(*everyone, strict=True)
    if not any(bad):
        fault = _disagreement(ranks, checksums, lists)
    if not isinstance(given, list):
        count = max(least, min(most, max(rows)))
        listed = [given[r.start : r.stop] for r in (even(len(given), count, i) for i in range(count))]
    agreed = Agreed(
        [rows if len(rows) else blank(1, 1) for rows in listed],
        [len(rows) > 0 for rows in listed],
        sum(dict(zip(ranks, tokens, strict=True)).values()),
        max(longest),
        fault,
    )
    _follow_first_stage(agreed, any(bad) or fault is not None, checksum, axes)
    return agreed


def _disagreement(
    ranks: tuple[int, ...], checksums: tuple[int, ...], lists: tuple[int, ...]
) -> Exception | None:
    if len(set(lists)) > 1:
        found = ", ".join(f"a list of {n}" if n else "a dict" for n in sorted(set(lists)))
        return ValueError(f"Ranks passed {found}. Pass lists that are equally long on all ranks.")
    if len(set(zip(ranks, checksums, strict=True))) > len(set(ranks)):
        return _different()
    return None


def _different() -> Exception:
    return ValueError(
        "Ranks with the same data_rank passed different batches. Choose the data by model.data_rank and "
        "model.data_size, and seed any shuffle alike on all ranks."
    )


def _follow_first_stage(agreed: Agreed, stopped: bool, checksum: int, axes: Axes) -> None:
    pp, device = axes.pp, axes.device
    header = torch.tensor([stopped, len(agreed.microbatches), checksum], device=device)
    shapes = torch.tensor([rows.ids.shape for rows in agreed.microbatches], device=device)
    if pp.rank > 0:
        collectives.exchange((), [(pp.rank - 1, header)], pp.group).wait()
        shapes = shapes.new_empty(int(header[1]), 2)
        collectives.exchange((), [(pp.rank - 1, shapes)], pp.group).wait()
    if pp.rank < pp.size - 1:
        agreed.sent = [collectives.exchange([(pp.rank + 1, x)], (), pp.group) for x in (header, shapes)]
    first_stopped, count, first_checksum = header.tolist()
    if first_stopped:
        for pending in agreed.sent:
            pending.wait()
        raise_everywhere(agreed.fault)
    if stopped or (count, first_checksum) != (len(agreed.microbatches), checksum):
        agreed.fault = agreed.fault or (None if stopped else _different())
        agreed.microbatches = [blank(*shape) for shape in shapes.tolist()]
        agreed.real = [False] * count


class Outcome:
    """What a call adds up over all ranks."""

    def __init__(self, agreed: Agreed, experts: tuple[int, int], axes: Axes) -> None:
        self.agreed, self.axes = agreed, axes
        self.loss = torch.zeros((), dtype=torch.float64, device=axes.device)
        self.tally = Tally(*experts, axes.device)
        self.fault = agreed.fault
        self._sum: tuple[Tensor, Any] | None = None

    def start(self) -> None:
        """Called once this rank has no more to add, and has sent the other stages all they need."""
        if self._sum is None:
            failed = self.loss.new_full((1,), self.fault is not None)
            flat = torch.cat([failed, self.loss[None], self.tally.flatten()])
            self._sum = flat, dist.all_reduce(flat, async_op=True) if dist.get_world_size() > 1 else None

    def finish(self, may_fail: bool) -> None:
        """Raises if any rank failed. Looking costs a wait for the device, so it is done only if one may."""
        self.start()
        assert self._sum is not None
        flat, work = self._sum
        for pending in (*self.agreed.sent, *([work] if work else [])):
            pending.wait()
        if (may_fail or self.axes.pp.size > 1) and flat[0] > 0:
            raise_everywhere(self.fault)
        self.loss = flat[1]
        self.tally.take(flat[2:])
