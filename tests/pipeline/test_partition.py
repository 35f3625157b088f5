from itertools import accumulate, combinations_with_replacement, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_5d.pipeline.partition import balance
from torch_5d.pipeline.schedules.registry import layout


def busiest(edges, costs, first, last, placement):
    stages = [sum(costs[a:b]) for a, b in pairwise(edges)]
    stages[0] += first
    stages[-1] += last
    ranks = [
        sum(load / len(holders) for load, holders in zip(stages, placement, strict=True) if rank in holders)
        for rank in range(len(placement))
    ]
    return max(ranks), max(stages)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    costs=st.lists(st.sampled_from([1, 2, 4, 8]), max_size=7) | st.lists(st.just(2), max_size=9),
    first=st.sampled_from([0, 1, 4]),
    last=st.sampled_from([0, 1, 4, 16]),
    shape=st.sampled_from([("1f1b", 1), ("1f1b", 4), ("zb-v", 2), ("interleaved", 2, 3), ("dualpipe", 4)]),
)
def test_no_cut_is_better(costs, first, last, shape):
    placement, n = layout(*shape), len(costs)
    counts = balance(costs, first, last, placement)
    assert (len(counts), sum(counts)) == (len(placement), n)
    cuts = combinations_with_replacement(range(n + 1), len(placement) - 1)
    best = min(busiest((0, *cut, n), costs, first, last, placement) for cut in cuts)
    assert busiest(accumulate(counts, initial=0), costs, first, last, placement) == best


def test_a_heavy_head_gets_no_blocks():
    assert balance([1] * 8, 0, 8, layout("1f1b", 2)) == [8, 0]
    assert balance([1] * 8, 0, 8, layout("zb-v", 2)) == [0, 4, 4, 0]


@pytest.mark.parametrize(
    ("costs", "shape", "most"),
    [
        ([2] * 126, ("interleaved", 16, 8), 18),
        ([1] * 3 + [2] * 58, ("zb-v", 8), 16),
        ([1, 3] * 30, ("1f1b", 8), 16),
    ],
)
def test_large_models_reach_the_mean(costs, shape, most):
    placement = layout(*shape)
    counts = balance(costs, 0, 6, placement)
    assert sum(counts) == len(costs)
    assert busiest(accumulate(counts, initial=0), costs, 0, 6, placement)[0] == most
