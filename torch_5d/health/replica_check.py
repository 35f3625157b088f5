"""Compares the copies of every weight, which must be equal bit for bit.

Each rank sums the bits of the pieces that it holds. The first holder of a piece counts its sum negatively,
once for each other holder, so one small all-reduce gives zeros unless copies differ.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torch_5d.core import mesh
from torch_5d.core.comm import collectives
from torch_5d.core.comm.rank_errors import RankError, describe_ranks
from torch_5d.core.shard_spec import ShardPiece
from torch_5d.expert.routing import BIAS
from torch_5d.health.fingerprint import fingerprint
from torch_5d.models import inventory
from torch_5d.zero.weight import Weight


class _Copy(NamedTuple):
    number: int  # among the weights, and then the buffers
    where: str  # in the original
    values: Tensor
    holders: int
    first: bool


def _holders(weight: Weight, piece: ShardPiece) -> int:
    layout, domain = weight.layout, weight.domain
    counts = [domain.replicas.size, domain.shards.size // layout.shards]
    for cut, size, _ in layout.cuts:
        if cut is None:
            counts.append(size)
        elif cut.overlaps:
            start = piece.original[cut.dim].start
            counts.append(sum(any(start in span for span in spans) for spans in cut.ranges))
    return math.prod(counts)


def _copies(
    weights: Sequence[Weight], buffers: Sequence[inventory.Buffer], axes: mesh.Axes
) -> Iterator[_Copy]:
    """Shadows are left out, since each call overwrites them. So are buffers that a model may change."""
    for index, weight in enumerate(weights):
        for piece in weight.layout.pieces if weight.parameter is not None else ():
            if (holders := _holders(weight, piece)) > 1:
                first = piece in weight.canonical_pieces
                yield _Copy(index, str(piece.original), weight.shard[piece.local], holders, first)
    for index, buffer in enumerate(buffers, len(weights)):
        if buffer.slots[0][1] == BIAS and axes.pp.rank in buffer.holders:
            first = buffer.holders[0] == axes.pp.rank and axes.stage.rank == 0
            yield _Copy(index, "", inventory.value(buffer), len(buffer.holders) * axes.stage.size, first)


@torch.no_grad()
def compare(
    weights: Sequence[Weight], buffers: Sequence[inventory.Buffer], axes: mesh.Axes, calls: int
) -> None:
    """Raises `RankError` on all ranks if any copies differ."""
    names = [one.names[0] for one in weights] + [one.names[0] for one in buffers]
    totals = torch.zeros(len(names), dtype=torch.long, device=axes.device)
    marks = [(copy, fingerprint(copy.values)) for copy in _copies(weights, buffers, axes)]
    for copy, mark in marks:
        totals[copy.number] += mark * (1 - copy.holders if copy.first else 1)
    damaged = collectives.all_reduce(totals, mesh.world()).nonzero().flatten().tolist()
    if not damaged:
        return
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, {copy.where: int(x) for copy, x in marks if copy.number == damaged[0]})
    more = f" So do those of {len(damaged) - 1} more." if len(damaged) > 1 else ""
    raise RankError(
        f"The copies of {names[damaged[0]]} differ after {calls} calls: {_odd_ones(everyone)}.{more} "
        "Memory was corrupted, or the ranks changed the weight differently, as with different optimizer "
        "settings. Resume from an earlier checkpoint."
    )


def _odd_ones(everyone: list[dict[str, int]]) -> str:
    pieces: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, marks in enumerate(everyone):
        for where, mark in marks.items():
            pieces[where][rank] = mark
    odd, rest = set(), set()
    for held in pieces.values():
        if len(counts := Counter(held.values())) > 1:
            ((usual, _),) = counts.most_common(1)
            odd |= {rank for rank, mark in held.items() if mark != usual}
            rest |= {rank for rank, mark in held.items() if mark == usual}
    return f"{describe_ranks(odd)} against {describe_ranks(rest)}"
