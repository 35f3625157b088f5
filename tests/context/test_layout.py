"""Each rank's share of packed rows: even work, by a count of the mask's pairs, at a bounded cost."""

import random

import pytest
import torch
from expecttest import assert_expected_inline

from tests.context.reference import dense_mask, packed, tree
from tests.context.test_tiles import on_rank, route_of
from torch_5d.context.costs import TokenCosts
from torch_5d.kernels.attention.masks import Band


def log_normal(rows, length, median, seed):
    draw, found = random.Random(seed), []
    for _ in range(rows):
        found.append([])
        while room := length - sum(found[-1]):
            found[-1].append(min(room, 1 + int(median * draw.lognormvariate(0, 1.8))))
    return packed(*found)


def busiest(length, size, costs, window=None, **described):
    pairs = dense_mask(length, window=window, **described).sum((0, 2))
    layout = on_rank(size, 0, length, costs=costs, **described).layout
    work = torch.stack([pairs[layout.positions(rank)].sum() for rank in range(size)])
    return float(work.max() / work.double().mean())


def test_a_long_document_has_a_zigzag_of_its_own():
    layout = on_rank(2, 0, 24, documents=packed([4, 16, 1, 3]), costs=TokenCosts(0)).layout
    assert_expected_inline(
        "".join(str(int(place) // 12) for place in layout.order), """011000001111111100000110"""
    )


@pytest.mark.parametrize(("rows", "size", "window"), [(1, 2, None), (1, 4, None), (3, 4, None), (1, 4, 300)])
def test_attention_alone_is_even(rows, size, window):
    batches = [log_normal(rows, 2048, 60, seed) for seed in range(4)]
    given, even = (
        max(busiest(2048, size, costs, window, documents=documents) for documents in batches)
        for costs in (None, TokenCosts(0, (window,)))
    )
    assert given > 1.15 and even < 1.05


def test_a_tree_is_even():
    parents = tree([(-1, 100)] * 6 + [(-1, 900), *[(1499, 137)] * 4])
    assert busiest(2048, 4, TokenCosts(0), parents=parents) < 1.03 < busiest(2048, 4, None, parents=parents)


@pytest.mark.parametrize(
    "described",
    [
        {"documents": log_normal(2, 509, 30, 0)},
        {"documents": packed([200, -9, 300], [500, -9])},
        {"parents": tree([(-1, 300), (99, 200), (349, 9)], [(-1, 9), (-1, 500)])},
        {"padding": torch.arange(509) < torch.tensor([[0], [77]])},
    ],
)
def test_the_estimate_is_the_count(described):
    layout = on_rank(4, 0, 509, **described, costs=TokenCosts(7, (None, 9))).layout
    pairs = sum(dense_mask(509, window=window, **described).sum((0, 2)) for window in (None, 9))
    pairs = torch.nn.functional.pad(pairs, (0, 3))
    assert layout.work == [14 * 128 + int(pairs[layout.positions(rank)].sum()) / 2 for rank in range(4)]


def test_documents_whose_attention_is_cheap_keep_the_plain_zigzag():
    documents = log_normal(1, 2048, 60, 0)
    plain, cheap = (on_rank(4, 0, 2048, documents=documents, costs=x) for x in (None, TokenCosts(10**5)))
    assert cheap.layout.held == plain.layout.held


def test_a_turn_of_the_ring_stays_a_call_or_two():
    length = 2**17
    for seed in range(3):
        tokens = on_rank(8, 3, length, documents=log_normal(1, length, 2000, seed), costs=TokenCosts(28_000))
        route = route_of(tokens, Band.of(length, True, None), "varlen")
        assert max(len(calls) for calls in (route.calls, *(step.calls for step in route.steps))) <= 2


@pytest.mark.parametrize("transport", ["ring", "ulysses-ring"])
def test_shares_join_in_order(transport):
    options = {"transport": transport, "ranks_per_node": 2, "multiple": 3, "costs": TokenCosts(0)}
    layout = on_rank(6, 0, 500, documents=log_normal(1, 500, 30, 1), **options).layout
    whole = torch.arange(6 * layout.local)
    shares = [layout.share(whole, rank, 0) for rank in range(6)]
    assert all(torch.equal(share, layout.positions(rank)) for rank, share in enumerate(shares))
    assert torch.equal(layout.join(shares, 0), whole) and torch.equal(torch.cat(shares)[layout.order], whole)
