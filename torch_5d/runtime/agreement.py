"""Ranks agree on a call: that every batch is good, how many microbatches there are, and the loss.

The ranks of one stage agree before they start. Stages do not wait for each other, since a zero-bubble
schedule starts the next step on the first rank while the last still works. Instead the first stage's
shapes travel down the pipeline, a stage whose batch is bad or different plays along with blank rows,
and everyone hears of it with the loss, before any gradient is kept.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from torch_5d.core import collectives, host, mesh
from torch_5d.core.collectives import Pending
from torch_5d.core.mesh import Axes
from torch_5d.core.rank_errors import describe_ranks, raise_on_all_ranks
from torch_5d.core.shard_spec import even
from torch_5d.expert.moe_context import RouterStatistics
from torch_5d.health.fingerprint import sampled
from torch_5d.health.straggler import StageTimes
from torch_5d.runtime.batch import IGNORED, CheckedBatch, blank
from torch_5d.runtime.user_changes import UserChanges

_MICRO = 10**6
_TIMES = len(StageTimes._fields)


@dataclass
class Agreed:
    microbatches: list[CheckedBatch]
    real: list[bool]  # false for blank ones
    tokens: int  # counted, in the global batch
    longest: int  # its largest position
    times: StageTimes
    hooked: bool  # whether a rank of this stage has hooks, which may report a fault
    stopped: bool  # whether one of them has a fault already
    fault: Exception | None = None
    sent: list[Pending] = field(default_factory=list)


class _Header(NamedTuple):
    """What each rank of a stage tells the others."""

    rank: int
    bad: int
    data_rank: int
    checksum: int
    listed: int  # the length of its list, or 0 for a dict
    rows: int
    tokens: int
    longest: int
    microseconds: int
    frozen: int  # a checksum of which weights are
    hooked: int


def agree(
    read: Callable[[], CheckedBatch | list[CheckedBatch]],
    most: int,
    least: int,
    axes: Axes,
    divisor: object,
    busy: float,
    changes: UserChanges,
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
    mine = _Header(
        dist.get_rank(),
        fault is not None,
        axes.data_rank,
        checksum,
        len(given) if isinstance(given, list) else 0,
        len(listed[0]),
        sum(int((rows.targets != IGNORED).sum()) for rows in listed),
        max(int(rows.positions.max()) if len(rows) else 0 for rows in listed),
        int(busy * _MICRO),
        changes.frozen_checksum,
        changes.has_hooks,
    )
    with host.aside(axes.device):
        table = [list(mine)]
        if axes.stage.size > 1:
            own = host.send(torch.tensor(table, device="cpu"), axes.device)
            table = host.read(collectives.all_gather(own, 0, axes.stage.group))
    headers = [_Header(*row) for row in table]
    if not (bad := any(header.bad for header in headers)):
        fault = _disagreement(headers) or _frozen_unequally(headers, changes, axes)
    if not (stopped := bad or fault is not None):
        changes.follow()
    if not isinstance(given, list):
        count = max(least, min(most, max(header.rows for header in headers)))
        listed = [given[r.start : r.stop] for r in (even(len(given), count, i) for i in range(count))]
    agreed = Agreed(
        [rows if len(rows) else blank(1, 1) for rows in listed],
        [len(rows) > 0 for rows in listed],
        sum({header.data_rank: header.tokens for header in headers}.values()),
        max(header.longest for header in headers),
        StageTimes.of([x.microseconds / _MICRO for x in headers], [x.rank for x in headers]),
        any(header.hooked for header in headers),
        stopped,
        fault,
    )
    _follow_first_stage(agreed, stopped, checksum, axes)
    return agreed


def longest_of_each(microbatches: list[CheckedBatch], axes: Axes) -> list[int]:
    """Each microbatch's largest position on any data rank."""
    own = torch.tensor([[int(rows.positions.max()) for rows in microbatches]], device="cpu")
    with host.aside(axes.device):
        table = host.read(collectives.all_gather(host.send(own, axes.device), 0, axes.stage.group))
    return [max(column) for column in zip(*table, strict=True)]


def _checksum(rows: CheckedBatch) -> int:
    scaling = [rows.weights, *(rows.extras[key] for key in sorted(rows.extras))]
    return hash((rows.checksum(), *(sampled(x) for x in scaling if x is not None)))


def _disagreement(headers: list[_Header]) -> Exception | None:
    if len(lists := {header.listed for header in headers}) > 1:
        found = ", ".join(f"a list of {n}" if n else "a dict" for n in sorted(lists))
        return ValueError(f"Ranks passed {found}. Pass lists that are equally long on all ranks.")
    first: dict[int, _Header] = {}
    for header in headers:
        if (other := first.setdefault(header.data_rank, header)).checksum != header.checksum:
            return _different(other.rank, header.rank)
    return None


def _frozen_unequally(headers: list[_Header], changes: UserChanges, axes: Axes) -> Exception | None:
    if len({header.frozen for header in headers}) == 1:
        return None
    lists: list[Any] = [None] * len(headers)
    dist.all_gather_object(lists, changes.frozen(), axes.stage.group)
    name = next(name for names in lists for name in names if not all(name in others for others in lists))
    ranks = describe_ranks(header.rank for header, names in zip(headers, lists, strict=True) if name in names)
    return ValueError(f"{name} is frozen on {ranks} only. Set requires_grad alike on all ranks.")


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
        raise_on_all_ranks(agreed.fault)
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
        self.tally = RouterStatistics(*experts, axes.device)
        self.fault = agreed.fault
        self.times = [agreed.times]  # of every pipeline rank, after `finish`
        self._sum: tuple[Tensor, Pending] | None = None

    def fail(self, fault: Exception) -> None:
        """Every rank hears of the first fault with the loss."""
        self.fault = self.fault or fault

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
                raise_on_all_ranks(self.fault)
            if times:
                self.times = [StageTimes(*times[i : i + _TIMES]) for i in range(0, len(times), _TIMES)]
        self.loss = flat[head]
        self.tally.take(flat[head + 1 :])
