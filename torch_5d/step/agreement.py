"""Ranks agree on a call: that every batch is good, how many microbatches there are, and the loss.

The ranks of one stage agree before they start. Stages do not wait for each other, since a zero-bubble
schedule starts the next step on the first rank while the last still works. Instead the first stage's
shapes travel down the pipeline, a stage whose batch is bad or different plays along with blank rows,
and everyone hears of it with the loss, before any gradient is kept.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from torch_5d.core import collectives, host, mesh
from torch_5d.core.collectives import Pending
from torch_5d.core.layout import even
from torch_5d.core.mesh import Axes
from torch_5d.core.together import raise_everywhere
from torch_5d.expert.visit import Tally
from torch_5d.health.fingerprint import sampled
from torch_5d.health.pace import StageTimes
from torch_5d.step.batch import IGNORED, Rows, blank

_MICRO = 10**6
_TIMES = len(StageTimes._fields)


@dataclass
class Agreed:
    microbatches: list[Rows]
    real: list[bool]  # false for blank ones
    tokens: int  # counted, in the global batch
    longest: int  # its largest position
    times: StageTimes
    fault: Exception | None = None
    sent: list[Pending] = field(default_factory=list)


def agree(
    read: Callable[[], Rows | list[Rows]], most: int, least: int, axes: Axes, divisor: object, busy: float
) -> Agreed:
    """Cuts this rank's batch into `least` to `most` microbatches, as many as every other rank has.

    `divisor` is the user's `tokens`, and `busy` this rank's seconds of work since the last call.
    """
    fault: Exception | None = None
    try:
        given = read()
    except ValueError as error:
        given, fault = blank(1, 1), error
    listed = given if isinstance(given, list) else [given]
    divisor = -1 if divisor is None or fault else float(cast(float, divisor))
    checksum = hash((*map(_checksum, listed), divisor))
    mine = [
        fault is not None,
        axes.data_rank,
        checksum,
        len(given) if isinstance(given, list) else 0,
        len(listed[0]),
        sum(int((rows.targets != IGNORED).sum()) for rows in listed),
        max(int(rows.positions.max()) if len(rows) else 0 for rows in listed),
        int(busy * _MICRO),
        dist.get_rank(),
    ]
    with host.aside(axes.device):
        table = [mine]
        if axes.stage.size > 1:
            own = host.send(torch.tensor(table, device="cpu"), axes.device)
            table = host.read(collectives.all_gather(own, 0, axes.stage.group))
    bad, ranks, checksums, lists, rows, tokens, longest, micros, who = zip(*table, strict=True)
    if not any(bad):
        fault = _disagreement(who, ranks, checksums, lists)
    if not isinstance(given, list):
        count = max(least, min(most, max(rows)))
        listed = [given[r.start : r.stop] for r in (even(len(given), count, i) for i in range(count))]
    agreed = Agreed(
        [rows if len(rows) else blank(1, 1) for rows in listed],
        [len(rows) > 0 for rows in listed],
        sum(dict(zip(ranks, tokens, strict=True)).values()),
        max(longest),
        StageTimes.of([x / _MICRO for x in micros], who),
        fault,
    )
    _follow_first_stage(agreed, any(bad) or fault is not None, checksum, axes)
    return agreed


def _checksum(rows: Rows) -> int:
    scaling = [rows.weights, *(rows.extras[key] for key in sorted(rows.extras))]
    return hash((rows.checksum(), *(sampled(x) for x in scaling if x is not None)))


def _disagreement(
    who: tuple[int, ...], ranks: tuple[int, ...], checksums: tuple[int, ...], lists: tuple[int, ...]
) -> Exception | None:
    if len(set(lists)) > 1:
        found = ", ".join(f"a list of {n}" if n else "a dict" for n in sorted(set(lists)))
        return ValueError(f"Ranks passed {found}. Pass lists that are equally long on all ranks.")
    first: dict[int, tuple[int, int]] = {}
    for rank, data_rank, checksum in zip(who, ranks, checksums, strict=True):
        other, theirs = first.setdefault(data_rank, (rank, checksum))
        if checksum != theirs:
            return _different(other, rank)
    return None


def _different(one: int, other: int) -> Exception:
    return ValueError(
        f"Ranks with the same data_rank passed different batches: ranks {one} and {other}. Choose the data "
        "by model.data_rank and model.data_size, and seed any shuffle alike on all ranks."
    )


def _follow_first_stage(agreed: Agreed, stopped: bool, checksum: int, axes: Axes) -> None:
    pp, first = axes.pp, [int(stopped), len(agreed.microbatches), checksum]
    own = first, [rows.ids.shape for rows in agreed.microbatches]
    header, shapes = (host.send(torch.tensor(x, device="cpu"), axes.device) for x in own)
    if pp.rank > 0:
        collectives.exchange((), [(pp.rank - 1, header)], pp.group).wait()
        first = header.tolist()
        shapes = shapes.new_empty(first[1], 2)
        collectives.exchange((), [(pp.rank - 1, shapes)], pp.group).wait()
    if pp.rank < pp.size - 1:
        agreed.sent = [collectives.exchange([(pp.rank + 1, x)], (), pp.group) for x in (header, shapes)]
    first_stopped, count, first_checksum = first
    if first_stopped:
        for pending in agreed.sent:
            pending.wait()
        raise_everywhere(agreed.fault)
    if stopped or (count, first_checksum) != (len(agreed.microbatches), checksum):
        if not stopped:
            agreed.fault = _different(dist.get_global_rank(pp.group, 0), dist.get_rank())
        agreed.microbatches = [blank(*shape) for shape in shapes.tolist()]
        agreed.real = [False] * count


class Outcome:
    """What a call adds up over all ranks."""

    def __init__(self, agreed: Agreed, experts: tuple[int, int], axes: Axes) -> None:
        self.agreed, self.axes = agreed, axes
        self.loss = torch.zeros((), dtype=torch.float64, device=axes.device)
        self.tally = Tally(*experts, axes.device)
        self.fault = agreed.fault
        self.times = [agreed.times]  # of every pipeline rank, after `finish`
        self._sum: tuple[Tensor, Pending] | None = None

    def start(self) -> None:
        """Called once this rank has no more to add, and has sent the other stages all they need."""
        if self._sum is None:
            failed = self.loss.new_full((1,), self.fault is not None)
            times, pp = [0.0] * self._timed, self.axes.pp
            if times and self.axes.stage.rank == 0:
                times[_TIMES * pp.rank : _TIMES * (pp.rank + 1)] = self.agreed.times
            timed = host.send(torch.tensor(times, dtype=torch.float64, device="cpu"), self.axes.device)
            flat = torch.cat([failed, timed, self.loss[None], self.tally.flatten()])
            self._sum = flat, collectives.start_sum([flat], mesh.world())

    @property
    def _timed(self) -> int:
        return _TIMES * self.axes.pp.size if self.axes.pp.size > 1 else 0

    def finish(self, may_fail: bool) -> None:
        """Raises if any rank failed. Looking costs a wait for the device, so it is done only if one may."""
        self.start()
        assert self._sum is not None
        flat, summing = self._sum
        for pending in (*self.agreed.sent, summing):
            pending.wait()
        head = 1 + self._timed
        if may_fail or self.axes.pp.size > 1:
            failed, *times = flat[:head].tolist()
            if failed:
                raise_everywhere(self.fault)
            if times:
                self.times = [StageTimes(*times[i : i + _TIMES]) for i in range(0, len(times), _TIMES)]
        self.loss = flat[head]
        self.tally.take(flat[head + 1 :])
