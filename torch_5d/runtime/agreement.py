"""Ranks agree on a call: that every batch is good, and how many microbatches there are.

The ranks of one stage agree before they start. Stages do not wait for each other, since a zero-bubble
schedule starts the next step on the first rank while the last still works. Instead the first stage's
shapes travel down the pipeline, a stage whose batch is bad or different plays along with blank rows,
and everyone hears of it with the loss, before any gradient is kept.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torch_5d.core import host
from torch_5d.core.comm import collectives
from torch_5d.core.comm.collectives import Pending
from torch_5d.core.comm.rank_errors import describe_ranks, raise_on_all_ranks
from torch_5d.core.hook_reach import HookReach
from torch_5d.core.mesh import Axes
from torch_5d.health.straggler import StageTimes
from torch_5d.runtime.batch import IGNORED, GivenBatch
from torch_5d.runtime.cut import Piece
from torch_5d.runtime.user_changes import UserChanges

_MICRO = 10**6


class OwnWork(NamedTuple):
    """What a rank has made of its batch."""

    freedom: int  # to repack it
    microbatches: int
    filled: int  # the first so many of those, if the others may be skipped
    computed: int  # tokens
    work: int


@dataclass
class Agreed:
    checksum: int  # of this rank's batch
    freedoms: set[int]  # to repack, of the ranks
    microbatches: int  # the most on any data rank
    filled: int  # of those, as many as are run
    idle: bool  # whether a data rank could fill more of these than it has
    computed: int  # the tokens that go through the blocks, of the global batch
    work: list[float]  # of each rank in this stage
    tokens: int  # counted, in the global batch
    longest: int  # its largest position
    times: StageTimes
    hooked: HookReach  # true if a rank of this stage has hooks, which may report a fault
    stopped: bool  # whether one of them has a fault already
    images: bool  # whether any data rank's batch has images, spans or several rows of positions
    fault: Exception | None = None
    sent: list[Pending] = field(default_factory=list)

    @property
    def imbalance(self) -> float:
        return max(self.work) * len(self.work) / sum(self.work) if any(self.work) else 1.0


class _Header(NamedTuple):
    """What each rank of a stage tells the others."""

    rank: int
    bad: int
    data_rank: int
    checksum: int
    listed: int  # the length of its list, or 0 for a dict
    freedom: int
    microbatches: int
    filled: int
    computed: int
    work: int
    tokens: int
    longest: int
    microseconds: int
    frozen: int  # a checksum of which weights are
    hooked: int
    images: int


def agree(given: GivenBatch, workload: OwnWork, axes: Axes, busy: float, changes: UserChanges) -> Agreed:
    """Among the ranks of one stage. `busy` is this rank's seconds of work since the last call."""
    fault = given.fault
    mine = _Header(
        dist.get_rank(),
        fault is not None,
        axes.data_rank,
        given.checksum(),
        len(given.parts) * given.listed,
        *workload,
        sum(int((rows.targets != IGNORED).sum()) for rows in given.parts),
        max(int(rows.positions.max()) if len(rows) else 0 for rows in given.parts),
        int(busy * _MICRO),
        changes.frozen_checksum,
        int(changes.hook_reach),
        any(rows.images for rows in given.parts),
    )
    headers = [_Header(*row) for row in gather(list(mine), axes)]
    if not (bad := any(header.bad for header in headers)):
        fault = _disagreement(headers) or _frozen_unequally(headers, changes, axes)
    if not (stopped := bad or fault is not None):
        changes.follow()
    return Agreed(
        mine.checksum,
        {header.freedom for header in headers},
        max(header.microbatches for header in headers),
        filled := max(header.filled for header in headers),
        any(header.filled < min(filled, header.microbatches) for header in headers),
        sum({header.data_rank: header.computed for header in headers}.values()),
        [header.work for header in headers],
        sum({header.data_rank: header.tokens for header in headers}.values()),
        max(header.longest for header in headers),
        StageTimes.of([x.microseconds / _MICRO for x in headers], [x.rank for x in headers]),
        HookReach(max(header.hooked for header in headers)),
        stopped,
        any(header.images for header in headers),
        fault,
    )


def longest_of_each(given: GivenBatch, axes: Axes) -> list[int]:
    """Each microbatch's largest position on any data rank."""
    table = gather([int(rows.positions.max()) if len(rows) else 0 for rows in given.parts], axes)
    return [max(column) for column in zip(*table, strict=True)]


def gather(own: list[int], axes: Axes) -> list[list[int]]:
    """From every rank of the stage, without waiting for the device's other work."""
    if axes.stage.size == 1:
        return [own]
    with host.aside(axes.device):
        sent = host.send(torch.tensor([own], device="cpu"), axes.device)
        return host.read(collectives.all_gather(sent, 0, axes.stage.group))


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


class FirstStage(NamedTuple):
    """What it made of the batch. The other stages must take the same shapes."""

    checksum: int
    freedom: int
    shapes: list[list[int]]
    sent: list[Pending]

    def followed(self, agreed: Agreed, pieces: list[Piece], axes: Axes) -> list[Piece] | None:
        """Blank pieces of its shapes, if this stage's batch is bad or different."""
        agreed.sent, shapes = self.sent, [list(piece.rows.ids.shape) for piece in pieces]
        if not agreed.stopped and (agreed.checksum, shapes) == (self.checksum, self.shapes):
            return None
        if not agreed.stopped:
            agreed.fault = _different(dist.get_global_rank(axes.pp.group, 0), dist.get_rank())
        return [Piece.blank(*shape) for shape in self.shapes]


def hear_first_stage(agreed: Agreed, pieces: list[Piece], axes: Axes) -> FirstStage:
    """Raises on every rank if the first stage has a fault."""
    pp, sent = axes.pp, []
    first = [int(agreed.stopped), len(pieces), agreed.checksum, min(agreed.freedoms)]
    sizes = [list(piece.rows.ids.shape) for piece in pieces]
    if pp.rank == 0 and pp.size > 1:
        header, shapes = (host.send(torch.tensor(x, device="cpu"), axes.device) for x in (first, sizes))
    elif pp.rank > 0:  # In a dry run nothing arrives, and these keep their numbers.
        header, shapes = (torch.tensor(x, device=axes.device) for x in (first, sizes))
        collectives.exchange((), [(pp.rank - 1, header)], pp.group).wait()
        first = header.tolist()
        shapes = shapes if first[1] == len(pieces) else shapes.new_empty(first[1], 2)
        collectives.exchange((), [(pp.rank - 1, shapes)], pp.group).wait()
        sizes = shapes.tolist()
    if pp.rank < pp.size - 1:
        sent = [collectives.exchange([(pp.rank + 1, x)], (), pp.group) for x in (header, shapes)]
    stopped, _, checksum, freedom = first
    if stopped:
        for pending in sent:
            pending.wait()
        raise_on_all_ranks(agreed.fault)
    return FirstStage(checksum, freedom, sizes, sent)
