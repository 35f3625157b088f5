"""Plans as data: tiles cover what the mask shows exactly once, and both ends of a message agree."""

from types import SimpleNamespace

import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.context.reference import dense_mask, packed
from torch_5d.context.blocks import CPU, Kernel
from torch_5d.context.masks import Band
from torch_5d.context.tiles import Grain, Mask
from torch_5d.context.tokens import Tokens
from torch_5d.context.unfused import Scoring


def on_rank(size, rank, length, **options):
    return Tokens(SimpleNamespace(size=lambda: size, rank=lambda: rank), length, **options)


def all_tiles(route):
    return route.tiles + [tile for step in route.steps for tile in step.tiles]


def shown(tile, kernel):
    """What a kernel lets through."""
    seen = torch.ones(len(tile.queries), len(tile.keys), dtype=torch.bool)
    if tile.mask is Mask.CAUSAL:
        assert len(tile.queries) == len(tile.keys)
        return seen.tril()
    bias = kernel.bias(tile, torch.empty(0))
    return seen if bias is None else seen & (bias[:, 0] == 0)


@st.composite
def batches(draw):
    length = draw(st.integers(1, 70))

    def rows(values):
        runs = st.lists(st.tuples(values, st.integers(1, 30)), min_size=1, max_size=8)
        both = [[value for value, n in draw(runs) for _ in range(n)] for _ in range(2)]
        return torch.tensor([(row * length)[:length] for row in both]) if draw(st.booleans()) else None

    return length, {"documents": rows(st.integers(-2, 3)), "padding": rows(st.booleans())}


GRAINS = [Grain(4, 12, 4, 4), Grain(3, 8, 2, 100), Grain(2, 6, 6, 0, bounded=True), CPU]


@settings(derandomize=True, deadline=None, max_examples=250, database=None)
@given(batches(), st.integers(1, 5), st.booleans(), st.none() | st.integers(1, 80), st.sampled_from(GRAINS))
def test_tiles_cover_the_mask_once(batch, size, causal, window, grain):
    length, ids = batch
    band = Band.of(length, causal, window)
    ranks = [on_rank(size, rank, length, **ids) for rank in range(size)]
    covered = torch.zeros(2, length, length, dtype=torch.long)
    for tokens in ranks:
        route, kernel = (
            tokens.route(band, grain),
            Kernel(torch.empty(1, 1, 1, 1), tokens, band, Scoring(1, None, 0, 0)),
        )
        blocks = [(route.tiles, tokens.positions.tolist())]
        for turn, step in enumerate(route.steps):
            owner = ranks[step.owner]
            lending = owner.route(band, grain).steps[turn]
            assert (lending.borrower, lending.lent_count) == (tokens.rank, step.borrowed)
            blocks.append(
                (step.tiles, [i for place in lending.lent for i in owner.positions[place].tolist()])
            )
        for tiles, keys in blocks:
            for tile in tiles:
                q, k = tile.queries, tile.keys
                assert tokens.positions[tile.q].tolist() == list(q) and keys[tile.k] == list(k)
                if grain.bounded or tile.mask & (Mask.BAND | Mask.DOCUMENTS):
                    assert len(q) <= grain.strip and len(k) <= grain.width
                assert tile.mask is not Mask.BAND or grain.bounded or shown(tile, kernel).any(-1).all()
                covered[tile.rows, q.start : q.stop, k.start : k.stop] += shown(tile, kernel)
    assert (covered == dense_mask(length, causal=causal, window=window, **ids)).all()


def test_tiles_of_a_packed_row():
    tokens = Tokens(None, 2048, documents=packed([1280, 20, 30, 40, 300, -378]))
    tiles = tokens.route(Band.of(2048, True, None), CPU).tiles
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
    tiny = all_tiles(on_rank(64, 5, length, documents=position // 16).route(band, CPU))
    assert len(tiny) == length // 64 // CPU.strip
    scattered = all_tiles(on_rank(64, 5, length, padding=position % 50 == 7).route(band, CPU))
    assert len(scattered) == len(all_tiles(on_rank(64, 5, length).route(band, CPU)))
