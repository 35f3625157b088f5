"""Applies a function to whole matrices whose pieces lie on many ranks, each matrix on one of them.

    1. all-to-all    within a replica, the pieces of a matrix go to the rank that works on it
    2. all-to-all    the result goes back to every rank of the replica that holds a piece, copies included
    3. all-reduce    replicas work on different matrices, and add their results to the others' zeros

So each matrix is worked on once, and all copies get the same bits.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from torch_5d.core.comm import collectives
from torch_5d.core.mesh import Axes, Domain
from torch_5d.core.shard_spec import Box, ShardLayout
from torch_5d.zero.weight import Weight

ROUND = 2**26  # numbers that a rank holds whole at a time, unless one matrix is larger
DTYPE = torch.bfloat16  # of the messages: Muon's iteration starts by rounding to it


@dataclass(frozen=True)
class _Patch:
    """A rank's piece of one matrix."""

    local: tuple[slice | int, ...]  # in its shard
    original: Box  # in the matrix
    first: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.original)


_Held = dict[int, list[_Patch]]  # by the place of a rank within a replica


@dataclass(frozen=True)
class _Job:
    weight: int
    shape: tuple[int, ...]
    held: _Held
    replica: int
    worker: int  # its place within that replica


def _matrices(layout: ShardLayout, shards: int) -> list[_Held]:
    """Who holds what of each matrix: one for a 2-D weight, and one for each index of a 3-D one."""
    found: list[_Held] = [defaultdict(list) for _ in range(math.prod(layout.shape[:-2]))]
    places = itertools.product(*(range(size) for _, size, _ in layout.cuts), range(shards))
    for place, (*ranks, shard) in enumerate(places):
        cuts = tuple((cut, size, rank) for (cut, size, _), rank in zip(layout.cuts, ranks, strict=True))
        for piece in dataclasses.replace(layout, cuts=cuts, shard_rank=shard).pieces:
            if len(layout.shape) == 2:
                found[0][place].append(_Patch(piece.local, piece.original, piece.first))
                continue
            stack = piece.original[0]
            for row, index in enumerate(range(stack.start, stack.stop), piece.local[0].start):
                found[index][place].append(_Patch((row, *piece.local[1:]), piece.original[1:], piece.first))
    return found


def _cost(shape: Sequence[int]) -> int:
    return min(shape[-2:]) ** 2 * (2 * max(shape[-2:]) + min(shape[-2:]))


class WholeMatrices:
    """The work on some weights of one domain. All ranks of a pipeline stage make and run it together."""

    def __init__(self, weights: Sequence[Weight], domain: Domain, axes: Axes) -> None:
        self.weights, self.replicas, self.stage, self.device = (
            weights,
            domain.replicas,
            axes.stage,
            axes.device,
        )
        in_stage = {rank: i for i, rank in enumerate(dist.get_process_group_ranks(axes.stage.group))}
        own = domain.mesh.mesh.reshape(domain.replicas.size, -1)[domain.replicas.rank].tolist()
        self.peers = [in_stage[rank] for rank in own]  # by place
        self.place = own.index(dist.get_rank())
        self.rounds = list(self._rounds(domain.shards.size))

    def _rounds(self, shards: int) -> Iterator[list[_Job]]:
        """Dearest first, each to the least loaded rank that holds some of it, or whose replica does."""
        matrices = {layout: _matrices(layout, shards) for layout in {w.layout for w in self.weights}}
        loads = [[0] * self.replicas.size for _ in self.peers]
        jobs, sizes = list[_Job](), defaultdict[tuple[int, int], int](int)
        for index in sorted(range(len(self.weights)), key=lambda i: -_cost(self.weights[i].layout.shape)):
            layout = self.weights[index].layout
            shape = layout.shape[-2:]
            for held in matrices[layout]:
                load, worker = min((min(loads[place]), place) for place in held)
                replica = loads[worker].index(load)
                loads[worker][replica] += _cost(shape)
                if sizes[replica, worker] and sizes[replica, worker] + math.prod(shape) > ROUND:
                    yield jobs
                    jobs, sizes = [], defaultdict(int)
                sizes[replica, worker] += math.prod(shape)
                jobs.append(_Job(index, shape, held, replica, worker))
        yield jobs

    def run(
        self,
        read: Callable[[int, tuple[slice | int, ...]], Tensor],
        work: Callable[[int, Tensor], Tensor],
        write: Callable[[int, tuple[slice | int, ...], Tensor], None],
    ) -> None:
        """`read` and `write` a box of a weight's shard, and `work` on a whole matrix of that weight."""
        for jobs in self.rounds:
            ours = [job for job in jobs if job.replica == self.replicas.rank]
            own = [job for job in ours if job.worker == self.place]
            held = [(job, patch) for job in ours for patch in job.held.get(self.place, ())]
            wholes = {id(job): torch.empty(job.shape, dtype=DTYPE, device=self.device) for job in own}
            theirs = [(job, place, x) for job in own for place, patches in job.held.items() for x in patches]
            self._move(
                [(job.worker, read(job.weight, patch.local)) for job, patch in held if patch.first],
                [(place, wholes[id(job)][patch.original]) for job, place, patch in theirs if patch.first],
            )
            for job in own:
                wholes[id(job)] = work(job.weight, wholes[id(job)])

            everything = [(job, patch) for job in jobs for patch in job.held.get(self.place, ())]
            sizes = [math.prod(patch.shape) for _, patch in everything]
            flat = torch.zeros(sum(sizes), dtype=DTYPE, device=self.device)
            results = [
                (job, patch, x.view(patch.shape))
                for (job, patch), x in zip(everything, flat.split(sizes), strict=True)
            ]
            self._move(
                [(place, wholes[id(job)][patch.original]) for job, place, patch in theirs],
                [(job.worker, x) for job, _, x in results if job.replica == self.replicas.rank],
            )
            collectives.start_sum([flat] if len(flat) else [], self.replicas.group).wait()
            for job, patch, x in results:
                write(job.weight, patch.local, x)

    def _move(self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]) -> None:
        """Each with a place. Both ends list what passes between them in the same order."""
        counts = [[0] * self.stage.size for _ in range(2)]
        for messages, count in zip((sends, receives), counts, strict=True):
            messages.sort(key=lambda message: self.peers[message[0]])
            for place, x in messages:
                count[self.peers[place]] += x.numel()
        flat = torch.empty(sum(counts[0]), dtype=DTYPE, device=self.device)
        for (_, x), into in zip(sends, flat.split([x.numel() for _, x in sends]), strict=True):
            into.view(x.shape).copy_(x)
        if len(self.peers) > 1:
            flat, pending = collectives.all_to_all(flat, counts[0], counts[1], self.stage.group)
            pending.wait()
        for (_, into), x in zip(receives, flat.split([x.numel() for _, x in receives]), strict=True):
            into.copy_(x.view(into.shape))
