import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_5d.core.shard_spec import ShardLayout
from torch_5d.tensor import split


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.data())
def test_first_pieces_cover_the_original_once_and_fit_their_shards(data):
    kv_heads, group, shards, dim = (
        data.draw(st.integers(*span)) for span in ((1, 4), (1, 4), (1, 5), (0, 1))
    )
    ranks, parts = data.draw(st.integers(1, kv_heads * group)), data.draw(st.sampled_from(["q", "k", "kv"]))
    length = 2 * sum(kv_heads * (group if part == "q" else 1) for part in parts)
    cut = split.by_heads(dim, length, parts, kv_heads * group, kv_heads, ranks)
    original = torch.arange(1.0, 3 * length + 1).view((length, 3) if dim == 0 else (3, length))
    covered = torch.zeros_like(original)
    for rank in range(ranks):
        stored = []
        for layout in (
            ShardLayout(tuple(original.shape), ((cut, ranks, rank),), shards, i) for i in range(shards)
        ):
            stored.append(torch.zeros(layout.shard_shape))
            for piece in layout.pieces:
                stored[-1][piece.local] = original[piece.original]
                covered[piece.original] += piece.first
        part = original.index_select(dim, torch.tensor(list(itertools.chain(*cut.ranges[rank]))))
        gathered = torch.cat(stored)
        assert gathered.shape == layout.padded_shape
        assert torch.equal(gathered.narrow(dim, 0, part.size(dim)), part)
        assert gathered.sum() == part.sum()
    assert (covered == 1).all()


def test_a_ranks_query_heads_belong_to_its_kv_heads():
    for heads, kv_heads in ((9, 3), (8, 2), (7, 1), (12, 4)):
        for ranks in range(1, heads + 1):
            for rank in range(ranks):
                query, kv = split.heads_of(heads, kv_heads, ranks, rank)
                served = [kv[i * len(kv) // len(query)] for i in range(len(query))]
                assert served == [head // (heads // kv_heads) for head in query] != []


def test_few_experts_are_sharded_along_another_dimension():
    assert ShardLayout((2, 16, 8), (), shards=4).shard_shape == (2, 4, 8)
