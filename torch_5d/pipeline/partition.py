"""Cuts a model's blocks into stages, for `parallelize`, the planner, recipes and the torchtitan plug-in."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, combinations_with_replacement, pairwise

from torch_5d.core.errors import PlanError
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.table import Placement

_LEAST = 0.01  # of a block: what any stage costs, so that an empty one still takes time
_EXHAUSTIVE = 100_000  # cuts x stages, up to which every cut is tried
_MOVES = 400_000  # moves x stages, after which improving a cut stops


@dataclass(frozen=True, eq=False)
class Partition:
    placement: Placement
    layers: tuple[int, ...]  # the number of blocks in each stage
    costs: Costs  # of each stage, in forward passes of the average block

    @cached_property
    def ranks(self) -> int:
        return 1 + max(map(max, self.placement))

    @cached_property
    def chunks(self) -> int:
        return len(self.of_rank(0))

    def of_rank(self, rank: int) -> list[int]:
        return [stage for stage, holders in enumerate(self.placement) if rank in holders]

    def blocks(self, stage: int) -> range:
        return range(sum(self.layers[:stage]), sum(self.layers[: stage + 1]))


@lru_cache(maxsize=1024)
def partition(costs: tuple[float, ...], placement: Placement, layers: tuple[int, ...] | None) -> Partition:
    """`costs` are those of the embedding, each block and the head. With `layers=None` they are balanced."""
    blocks = len(costs) - 2
    unit = sum(costs[1:-1]) / blocks or 1.0
    entry, *body, head = (cost / unit for cost in costs)
    layers = layers or tuple(balance(body, entry, head, placement))
    if len(layers) != len(placement) or sum(layers) != blocks:
        raise PlanError(
            f"stage_layers={list(layers)} has {sum(layers)} blocks in {len(layers)} stages, but the model "
            f"has {blocks} and the schedule {len(placement)}. "
            f"{balance(body, entry, head, placement)} would work."
        )
    work = [_LEAST + sum(body[a:b]) for a, b in pairwise(accumulate(layers, initial=0))]
    work[0] += entry
    # The fused loss makes all three of the head's matmuls in the last stage's I.
    return Partition(placement, layers, Costs(tuple(work), (*work[:-1], work[-1] + 3 * head), tuple(work)))


def spread_evenly(blocks: int, stages: int, first: int, last: int) -> tuple[int, ...]:
    """torchtitan's cut, in which the embedding counts as `first` blocks and the head as `last`."""
    total = first + blocks + last
    layers = [total // stages + (stage < total % stages) for stage in range(stages)]
    layers[0] -= first
    layers[-1] -= last
    if min(layers) < 0:
        raise PlanError(
            f"The first and last stage cannot have {first} and {last} layers less than {total // stages}. "
            "Lower parallelism.pipeline_parallel_first_stage_less_layers or its twin, or use fewer stages."
        )
    return tuple(layers)


def balance(
    block_costs: Sequence[float], first_extra: float, last_extra: float, placement: Placement
) -> list[int]:
    """Blocks for each stage, perhaps none, so that the busiest rank does least, and then the busiest stage.

    The result is the best there is for equal blocks, for one stage a rank, and for small models.
    Otherwise it is a cut that moving one block does not improve.

    Args:
        first_extra, last_extra: What the first and last stage do besides: the embedding, and the head.
        placement: The ranks of each stage. Two copies of a stage do half of its work each.
    """
    model = _Model(block_costs, first_extra, last_extra, placement)
    blocks, stages = len(block_costs), len(placement)
    best = model.dealt()
    if len(set(block_costs)) <= 1:
        return best
    if math.comb(blocks + stages - 1, blocks) * stages <= _EXHAUSTIVE:
        cuts = combinations_with_replacement(range(blocks + 1), stages - 1)
        return min(([b - a for a, b in pairwise((0, *cut, blocks))] for cut in cuts), key=model.score)
    return min(model.improved(best), model.improved(model.packed()), key=model.score)


class _Model:
    def __init__(self, costs: Sequence[float], first: float, last: float, placement: Placement) -> None:
        # Whole numbers, so that equal loads compare as equal whatever the order of their sums.
        unit = (max(*costs, first, last) or 1.0) / (720720 << 20)
        self.before = list(accumulate((round(cost / unit) for cost in costs), initial=0))
        self.blocks = len(costs)
        self.extras = [0] * len(placement)
        self.extras[0] += round(first / unit)
        self.extras[-1] += round(last / unit)
        # Ranks that hold the same stages are equally busy, so they count as one.
        self.owners = [min(ranks) for ranks in placement]

    def stage_loads(self, counts: Iterable[int]) -> list[int]:
        edges = pairwise(accumulate(counts, initial=0))
        return [self.before[b] - self.before[a] + x for (a, b), x in zip(edges, self.extras, strict=True)]

    def rank_loads(self, stage_loads: Sequence[int]) -> list[int]:
        loads = [0] * (1 + max(self.owners))
        for owner, load in zip(self.owners, stage_loads, strict=True):
            loads[owner] += load
        return loads

    def score(self, counts: Sequence[int]) -> tuple[int, int, list[int], list[int]]:
        stages = sorted(loads := self.stage_loads(counts), reverse=True)
        ranks = sorted(self.rank_loads(loads), reverse=True)
        return ranks[0], stages[0], ranks, stages

    def dealt(self) -> list[int]:
        """The best cut if all blocks cost their mean. Ties go to later stages, which hold less."""
        cost = self.before[-1] // max(self.blocks, 1) or 1

        def deal(stage_limit: float, rank_limit: float, by_stage: bool) -> tuple[list[int], int, int]:
            counts, stages, ranks = [0] * len(self.extras), list(self.extras), self.rank_loads(self.extras)
            for _ in range(self.blocks):
                *_, negated = min(
                    (by_stage * load, ranks[owner], load, -stage)
                    for stage, (load, owner) in enumerate(zip(stages, self.owners, strict=True))
                    if load + cost <= stage_limit and ranks[owner] + cost <= rank_limit
                )
                counts[-negated] += 1
                stages[-negated] += cost
                ranks[self.owners[-negated]] += cost
            return counts, max(stages), max(ranks)

        _, _, rank_limit = deal(math.inf, math.inf, by_stage=False)
        _, stage_limit, _ = deal(math.inf, rank_limit, by_stage=True)
        return deal(stage_limit, rank_limit, by_stage=False)[0]

    def packed(self) -> list[int]:
        """The cut whose busiest stage does least."""

        def fill(limit: int) -> list[int]:
            edges = [0]
            for extra in self.extras:
                edges.append(bisect_right(self.before, self.before[edges[-1]] + limit - extra) - 1)
            return [b - a for a, b in pairwise(edges)]

        low, high = max(self.extras), max(self.extras) + self.before[-1]
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if sum(fill(middle)) == self.blocks else (middle + 1, high)
        return fill(low)

    def improved(self, counts: list[int]) -> list[int]:
        """Moves blocks away from the busiest rank or stage while that helps."""
        stages, budget = range(len(counts)), _MOVES
        while budget > 0:
            loads = self.stage_loads(counts)
            ranks = self.rank_loads(loads)
            busiest = ranks.index(max(ranks))
            givers = [
                s for s in stages if counts[s] and (self.owners[s] == busiest or s == loads.index(max(loads)))
            ]
            moves = [[n - (s == a) + (s == b) for s, n in enumerate(counts)] for a in givers for b in stages]
            budget -= len(moves) * len(stages)
            best = min([counts, *moves], key=self.score)
            if best == counts:
                break
            counts = best
        return counts
