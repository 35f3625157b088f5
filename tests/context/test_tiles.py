"""Plans as data: calls cover what the mask shows exactly once, and both ends of a message agree."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.context import stand_ins
from tests.context.reference import dense_mask, packed, tree
from torch_5d.context.costs import TokenCosts
from torch_5d.context.tokens import Tokens
from torch_5d.kernels.attention import cudnn, flex, varlen
from torch_5d.kernels.attention.backends import CPU, Backend
from torch_5d.kernels.attention.masks import Band
from torch_5d.kernels.attention.tiled import TileCall
from torch_5d.kernels.attention.tiles import Grain, TileMask


def on_rank(size, rank, length, **options):
    return Tokens(SimpleNamespace(size=lambda: size, rank=lambda: rank), length, **options)


def route_of(tokens, band, kernel, rows=1):
    return tokens.route(band, Backend(kernel, rows, torch.float32, torch.device("cpu")))


def all_calls(route):
    return route.calls + [call for step in route.steps for call in step.calls]


def shown(call):
    """What a kernel lets through, as [queries, keys] or for each row."""
    shape = call.q.stop - call.q.start, call.k.stop - call.k.start
    if isinstance(call, varlen.VarlenCall):
        return stand_ins.varlen_mask(*call._arguments[:4], call._arguments[5], call.left, call.right)
    if isinstance(call, flex.FlexCall):
        seen = stand_ins.flex_mask(call.block_mask)
        assert seen.sum() == seen[: shape[0], : shape[1]].sum()
        return seen[: shape[0], : shape[1]]
    seen = torch.ones(shape, dtype=torch.bool)
    if call.causal:
        assert shape[0] == shape[1]
        return seen.tril()
    bias = call.bias(torch.empty(0)) if isinstance(call, TileCall) else None
    return seen if bias is None else seen & (bias[:, 0] == 0)


def pairs_of(calls, queries, keys):
    """The row, query and key of each pair that the calls compute, on two rows at these positions."""
    rows = torch.arange(2)[:, None]
    for call in calls:
        q_rows, q = (call.of_queries(x).unsqueeze(-1) for x in torch.broadcast_tensors(rows, queries))
        k_rows, k = (call.of_keys(x).unsqueeze(-2) for x in torch.broadcast_tensors(rows, keys))
        *pairs, seen = torch.broadcast_tensors(q_rows, k_rows, q, k, shown(call))
        q_rows, k_rows, q, k = (x[seen] for x in pairs)
        assert torch.equal(q_rows, k_rows)
        yield from zip(q_rows.tolist(), q.tolist(), k.tolist(), strict=True)


@st.composite
def batches(draw):
    length = draw(st.integers(1, 70))

    def rows(values):
        runs = st.lists(st.tuples(values, st.integers(1, 30)), min_size=1, max_size=8)
        both = [[value for value, n in draw(runs) for _ in range(n)] for _ in range(2)]
        return torch.tensor([(row * length)[:length] for row in both]) if draw(st.booleans()) else None

    return length, {"documents": rows(st.integers(-2, 3)), "padding": rows(st.booleans())}


GRAINS = [Grain(4, 12, 4, 4), Grain(3, 8, 2, 100), Grain(2, 6, 6, 0, bounded=True), CPU]


@st.composite
def forests(draw):
    """Trees in any order, with spans that no branch leaves from, and now and then hidden tokens."""
    length, ids = draw(batches())
    spans = draw(batches())[1]["documents"]
    spans = None if spans is None else spans.repeat(1, length)[:, :length]
    if draw(st.booleans()):
        ids["parents"] = parents = torch.arange(-1, length - 1).repeat(2, 1)
        branches = st.tuples(st.integers(0, 1), st.integers(0, length - 1), st.integers(0, 70))
        for row, token, parent in draw(st.lists(branches, max_size=12)):
            parents[row, token] = parent % (token + 1) - 1
            if spans is not None:
                spans[row, parents[row, token]] = -1
    return length, ids | {"spans": spans}


def assert_covered_once(batch, size, causal, window, kernel, chunk=None, costs=None, whole=False):
    length, ids = batch
    band = Band.of(length, causal, window, chunk, 1 + whole)
    ranks = [on_rank(size, rank, length, costs=costs, **ids) for rank in range(size)]
    covered = []
    for tokens in ranks:
        route, mine = route_of(tokens, band, kernel, 2), tokens.positions
        own = sorted(pairs_of(route.calls, mine, mine))
        assert sorted(pairs_of(route.halves[0] + route.halves[1], mine, mine)) == own
        covered += own
        for turn, step in enumerate(route.steps):
            owner = ranks[step.owner]
            lending = route_of(owner, band, kernel, 2).steps[turn]
            assert (lending.borrower, lending.lent_count) == (tokens.rank, step.borrowed)
            keys = torch.cat([mine[:0], *(owner.positions[place] for place in lending.lent)])
            covered += pairs_of(step.calls, mine, keys)
        for call in all_calls(route) if isinstance(kernel, Grain) else ():
            tile = call.tile
            if kernel.bounded or tile.mask & (TileMask.BAND | TileMask.DOCUMENTS):
                assert len(tile.queries) <= kernel.strip and len(tile.keys) <= kernel.width
            assert tile.mask is not TileMask.BAND or kernel.bounded or shown(call).any(-1).all()
    expected = dense_mask(length, causal=causal, window=window, chunk=chunk, whole=whole, **ids).expand(
        2, -1, -1
    )
    assert sorted(covered) == list(map(tuple, expected.nonzero().tolist()))


LAYOUTS = batches(), st.integers(1, 5), st.booleans(), st.none() | st.integers(1, 80)


@settings(derandomize=True, deadline=None, max_examples=250, database=None)
@given(*LAYOUTS, st.sampled_from(GRAINS))
def test_tiles_cover_the_mask_once(batch, size, causal, window, grain):
    assert_covered_once(batch, size, causal, window, grain)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(*LAYOUTS, st.sampled_from(["varlen", "cudnn", "flex"]))
def test_a_gpus_calls_cover_the_mask_once(batch, size, causal, window, kernel):
    with mock.patch.object(cudnn, "MULTIPLE", 1), mock.patch.object(flex, "BLOCK", 4):
        assert_covered_once(batch, size, causal, window, kernel)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    forests(),
    st.integers(1, 4),
    st.none() | st.integers(1, 40),
    st.sampled_from([*GRAINS, "varlen", "cudnn", "flex"]),
    st.none() | st.integers(1, 30),
    st.sampled_from([None, TokenCosts(0)]),
    st.booleans(),
)
def test_trees_spans_and_chunks_are_covered_once(batch, size, window, kernel, chunk, costs, whole):
    with mock.patch.object(cudnn, "MULTIPLE", 1), mock.patch.object(flex, "BLOCK", 4):
        assert_covered_once(batch, size, True, window, kernel, chunk, costs, whole)


def answered(prompts):
    """One row: prompts of unequal lengths, each with eight answers of unequal lengths."""
    row, at = [], 0
    for i in range(prompts):
        prompt, answers = 700 + 13 * i, [100 + 7 * j + i for j in range(8)]
        row += [(-1, prompt), *((at + prompt - 1, n) for n in answers)]
        at += prompt + sum(answers)
    return Tokens(None, at, parents=tree(row))


@pytest.mark.parametrize(("window", "most"), [(None, 2), (4096, 2), (512, 15)])
def test_more_prompts_make_no_more_calls(window, most):
    for tokens in (answered(1), answered(20)):
        assert len(route_of(tokens, Band.of(tokens.length, True, window), "varlen").calls) <= most


def test_a_cpu_takes_all_later_answers_and_their_prompt_as_one_tile():
    tokens = answered(1)
    tiles = [call.tile for call in route_of(tokens, Band.of(tokens.length, True, None), CPU).calls]
    shared = [(t.queries, t.keys, t.mask) for t in tiles if t.queries.start >= 800 > t.keys.start]
    assert shared == [(range(800, tokens.length), range(700), TileMask.NONE)]


def test_images_make_one_more_call_and_chunks_none():
    position = torch.arange(4096)[None]
    tokens = Tokens(None, 4096, spans=torch.where(position % 700 < 256, position // 700, -1))
    bands = Band.of(4096, True, 1024), Band.of(4096, True, None, chunk=1000, spans=0)
    assert [len(route_of(tokens, band, "varlen").calls) for band in bands] == [2, 1]


@pytest.mark.parametrize(
    ("described", "causal", "message"),
    [
        ({"parents": torch.tensor([[-1, 0, 2, 1]])}, True, "Token 2 has the parent 2"),
        ({"parents": tree([(-1, 3), (0, 1)])}, False, "Only causal"),
        ({"parents": tree([(-1, 3), (0, 1)]), "spans": packed([2, -2])}, True, "within a span"),
    ],
)
def test_a_tree_that_has_no_meaning_is_refused(described, causal, message):
    with pytest.raises(ValueError, match=message):
        route_of(Tokens(None, 4, **described), Band.of(4, causal, None), CPU)


def test_tiles_of_a_packed_row():
    tokens = Tokens(None, 2048, documents=packed([1280, 20, 30, 40, 300, -378]))
    tiles = [call.tile for call in route_of(tokens, Band.of(2048, True, None), CPU).calls]
    lines = [
        f"{t.queries.start}:{t.queries.stop} x {t.keys.start}:{t.keys.stop} {t.mask.name}" for t in tiles
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
0:128 x 0:128 CAUSAL
128:256 x 0:256 BAND
256:384 x 0:384 BAND
384:512 x 0:512 BAND
512:640 x 0:512 NONE
512:640 x 512:640 CAUSAL
640:1280 x 0:640 NONE
640:768 x 640:768 CAUSAL
768:896 x 640:896 BAND
896:1024 x 640:1024 BAND
1024:1152 x 640:1152 BAND
1152:1280 x 640:1152 NONE
1152:1280 x 1152:1280 CAUSAL
1280:1370 x 1280:1370 BAND|DOCUMENTS
1370:1498 x 1370:1498 CAUSAL
1498:1626 x 1370:1626 BAND
1626:1670 x 1370:1670 BAND""",
    )


def test_tiny_documents_and_scattered_padding_make_few_tiles():
    length = 2**20
    position, band = torch.arange(length)[None], Band.of(length, True, None)
    tiny = all_calls(route_of(on_rank(64, 5, length, documents=position // 16), band, CPU))
    assert len(tiny) == length // 64 // CPU.strip
    scattered = all_calls(route_of(on_rank(64, 5, length, padding=position % 50 == 7), band, CPU))
    assert len(scattered) == len(all_calls(route_of(on_rank(64, 5, length), band, CPU)))


def test_sequences_of_a_padded_batch():
    """Padding after a row's tokens sees them all, and so takes a call of its own."""
    padding = torch.stack([torch.arange(10) < 3, torch.arange(10) >= 8, torch.arange(10) >= 5])
    calls = route_of(Tokens(None, 10, padding=padding), Band.of(10, True, None), "varlen", 3).calls
    assert_expected_inline(
        "\n".join(f"{x.q.start}, {x.k.start} + {x.edges}, window {x.left}, {x.right}" for x in calls),
        """\
3, 3 + [(0, 0), (7, 7), (15, 15), (17, 15), (17, 17), (22, 22)], window -1, 0
18, 10 + [(0, 0), (2, 8), (7, 8), (7, 10), (12, 15)], window -1, -1""",
    )


def test_padding_with_one_position_is_one_sequence():
    ids = {"documents": packed([20] + [1] * 40, [1] * 17 + [3] + [1] * 40), "padding": None}
    calls = route_of(Tokens(None, 60, **ids), Band.of(60, True, None), "varlen", 2).calls
    assert len(calls) == 2 and max(len(call.edges) for call in calls) < 8
    for size in (1, 2):
        assert_covered_once((60, ids), size, True, None, "varlen")


@pytest.mark.slow
def test_more_documents_than_a_grid_has_sequences():
    documents = torch.arange(140_000)[None] // 2
    calls = route_of(Tokens(None, 140_000, documents=documents), Band.of(140_000, True, None), "varlen").calls
    assert sum(len(call.edges) - 1 for call in calls) == 70_000
    assert max(len(call.edges) - 1 for call in calls) < 2**16
