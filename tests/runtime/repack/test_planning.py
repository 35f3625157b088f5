"""Which tokens are computed, and in which microbatch."""

import random
from functools import partial

import pytest
import torch
from torch.distributed import destroy_process_group, init_process_group
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_5d as t5
from benchmarks import real_batches
from tests.context.test_tiles import on_rank
from tests.runtime.repack import batches
from tests.tiny import tiny
from torch_5d.kernels.attention.masks import Band
from torch_5d.model import program_of
from torch_5d.runtime.batch import GivenBatch, read
from torch_5d.runtime.repack import balance
from torch_5d.runtime.repack.limits import Freedom
from torch_5d.runtime.repack.prefixes import PrefixTree
from torch_5d.runtime.repack.repacker import Repacker


@pytest.fixture(scope="module")
def cut():
    """The microbatches of a rank in a world of two data, pipeline or context ranks."""
    init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    repackers = {}

    def run(batch, count=1, family="llama", pp=1, cp=1, repack=True, vocabulary=512, **plan):
        if (key := (family, pp, cp, vocabulary, *plan.items())) not in repackers:
            model = tiny(family, max_position_embeddings=4096, vocab_size=vocabulary)
            parallel = t5.parallelize(model, t5.init_mesh(pp=pp, cp=cp, device="cpu"), t5.Plan(**plan))
            repackers[key] = Repacker(program_of(parallel))
        listed, spec = isinstance(batch, list), repackers[key].program.inputs
        given = GivenBatch([read(one, spec) for one in (batch if listed else [batch])], listed)
        return repackers[key].cut(given, count, Freedom.SHARE if repack else Freedom.AS_GIVEN)

    yield run
    destroy_process_group()


def sizes(pieces):
    return [piece.rows.ids.numel() * piece.real for piece in pieces]


def needed_prefixes(parts, tails):
    """Each distinct sequence of real tokens that ends in one which is needed."""
    found = set()
    for batch, owners in parts:
        ids = batch["input_ids"]
        real = batch.get("attention_mask", torch.ones_like(ids)).bool()
        positions = batch.get("position_ids", torch.arange(ids.size(1)).expand_as(ids))
        predicts = torch.nn.functional.pad(batch["labels"][:, 1:] != -100, (0, 1))
        for document in owners.unique():
            own = (owners == document) & (real | predicts)
            tokens = list(zip(ids[own].tolist(), positions[own].tolist(), real[own].tolist(), strict=True))
            last = len(tokens) if tails else max(predicts[own].nonzero().flatten().tolist(), default=-1) + 1
            found |= {tuple(tokens[: end + 1]) for end in range(last)}
    return found


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_each_needed_token_of_any_tree_is_computed_once(cut, family):
    for seed in range(120):
        (part, *_) = batches.drawn(seed)
        (piece,) = cut(part.batch, family=family)
        if piece.real and piece.origin is None:
            assert "attention_mask" not in part.batch or part.batch["attention_mask"].all(), seed
            least = len(needed_prefixes([part], family == "mixtral")) + len(part.owners.unique())
            assert least >= 0.95 * part.owners.numel(), seed
        else:
            assert sizes([piece]) == [len(needed_prefixes([part], family == "mixtral"))], seed


@pytest.mark.parametrize("pp", [1, 2])
def test_no_microbatch_outgrows_those_given(cut, pp):
    for seed in range(150):
        parts, count = [part.batch for part in batches.drawn(seed)], 1 + seed % 4
        batch = parts if len(parts) > 1 else parts[0]
        ours, given = (sizes(cut(batch, count, pp=pp, repack=repack)) for repack in (True, False))
        assert len(ours) >= len(given) and max(ours) <= max(given)
        for held in range(1, len(given) + 1) if pp > 1 else ():
            most = [max(sum(x[i : i + held]) for i in range(len(x))) for x in (ours, given)]
            assert most[0] <= most[1], seed


def test_full_rows_with_nothing_to_gain_stay_as_they_are(cut):
    ids = torch.randint(512, (4, 256), generator=torch.Generator().manual_seed(0))
    ids[:, 0] = 1  # BOS
    for piece in cut({"input_ids": ids}, 2) + cut(real_batches.documents(4, 256, 40, 512), 2):
        assert piece.origin is None and piece.rows.ids.shape == (2, 256)


def test_documents_of_one_length_stay_rows_with_no_mask(cut):
    ids = torch.arange(64).view(4, 16)
    (piece,) = cut({"input_ids": ids, "attention_mask": (torch.arange(16) < 9).long().expand(4, -1)})
    assert torch.equal(piece.rows.ids, ids[:, :8])
    assert piece.rows.documents is piece.rows.padding is piece.parents is None


def test_under_cp_they_are_one_row_so_that_their_keys_need_not_travel(cut):
    (piece,) = cut(batches.packed_rows([[17] * 4] * 2), cp=2)
    tokens = on_rank(2, 0, 8 * 16, documents=piece.rows.documents)
    assert piece.rows.ids.shape == (1, 8 * 16)
    assert tokens.borrowed(Band.of(tokens.length, True, None)) == [[0, 0], [0, 0]]


def test_a_lone_bos_makes_no_tree(cut):
    batch = batches.packed_rows([[200, 30, 282], [300, 212]])
    batch["input_ids"][batch["position_ids"] == 1] = torch.arange(5)
    batch["input_ids"][batch["position_ids"] == 0] = 1
    (piece,) = cut(batch | {"attention_mask": (torch.arange(512) < 511).long().expand(2, -1)})
    assert piece.parents is None and sizes([piece]) == [1024 - 5 - 2]


def test_answers_find_their_prompt_in_any_order_and_in_any_entry_of_a_list(cut):
    order = torch.randperm(32, generator=torch.Generator().manual_seed(0))
    batch = {key: x[order] for key, x in batches.answers(4, 8).items()}
    listed = [{key: x[i : i + 8] for key, x in batch.items()} for i in range(0, 32, 8)]
    for given in (batch, listed):
        assert sizes(cut(given, 4, pp=2)) == [12 + 8 * 3] * 4
        assert sum(sizes(cut(given, 4, vocabulary=batches.VOCABULARY))) == 4 * (12 + 8 * 3)


def test_without_a_pipeline_few_microbatches_are_filled_and_evenly(cut):
    batch = real_batches.chat(32, 256, batches.VOCABULARY)
    found = sizes(cut(batch, 8, vocabulary=batches.VOCABULARY))
    assert found[4:] == [0] * 4 and max(found) < 1.1 * min(found[:4])


def test_a_prompt_is_repeated_only_as_memory_or_a_pipeline_needs(cut):
    batch, cut = batches.answers(1, 8, prompt=24, answer=9), partial(cut, vocabulary=batches.VOCABULARY)
    assert sizes(cut(batch, 2)) == [24 + 8 * 8, 0]
    assert sizes(cut(batch, 4)) == [24 + 4 * 8] * 2 + [0, 0]
    assert sizes(cut(batches.answers(1, 8, prompt=8, answer=33), 4, pp=2)) == [8 + 2 * 32] * 4


def test_a_pipeline_gets_microbatches_of_even_cost(cut):
    batch = real_batches.chat(64, 512, 512)
    batch["input_ids"][:, :40] = 7  # a system prompt
    work = [piece.work for piece in cut(batch, 8, pp=2)]
    assert max(work) < 1.02 * sum(work) / 8


def test_attentions_square_counts_even_in_rows_with_no_room_to_spare(cut):
    batch = batches.packed_rows([[256, 256], [32] * 16])
    for family in ("llama", "mixtral"):
        pieces = cut(batch, 2, family, pp=2)
        assert pieces[0].work == pieces[1].work and sizes(pieces)[0] == sizes(pieces)[1] <= 512


def test_gaps_are_gathered_for_the_last_document():
    leaves = [balance.Subtree(n, n, 0, [i]) for i, n in enumerate([5, 4, 3, 3, 3])]
    dealt = balance.deal(leaves, [balance.SharedPrefix(0, 0)] * 5, balance.Capacity([9, 9], 0, abs), 1e9)
    assert sorted(map(sorted, dealt)) == [[0, 1], [2, 3, 4]]


def test_a_padding_free_row_fills_a_pipeline(cut):
    assert sizes(cut(batches.packed_rows([[11] * 8]), 4, pp=2)) == [20] * 4


def test_a_padding_free_row_is_cut_to_the_plans_size_though_it_is_one_tree(cut):
    batch = {key: x.view(1, -1) for key, x in batches.answers(1, 8, prompt=8, answer=33).items()}
    batch["position_ids"] = torch.arange(8 * 41)[None] % 41
    assert sizes(cut(batch, 4)) == [8 + 2 * 32] * 4


def test_the_heads_memory_counts_when_equal_rows_become_one(cut):
    batch = {"input_ids": torch.arange(64).expand(16, -1)}
    pieces = cut(batch, 8)
    assert all(len(piece.predictions.index) <= 4 * 63 for piece in pieces) and sum(sizes(pieces)) <= 8 * 63


def test_compiled_blocks_see_few_shapes(cut):
    pieces = [
        cut(real_batches.chat(8, 512, 512, seed, 0.3 + seed / 200), compile=True)[0] for seed in range(40)
    ]
    assert len({piece.rows.ids.shape for piece in pieces}) <= 8
    assert all(piece.rows.ids.numel() <= 1.125 * int((piece.rows.ids > 0).sum()) for piece in pieces)


def test_a_split_tree_shares_what_its_documents_have_in_common():
    def shared(texts):
        pairs = zip(["", *texts], texts, strict=False)
        return [max(n for n in range(len(b) + 1) if a.startswith(b[:n])) for a, b in pairs]

    draw = random.Random(0)
    for _ in range(50):
        texts = sorted("".join(draw.choices("ab", k=draw.randint(1, 6))) for _ in range(12))
        for tree in PrefixTree(list(range(12)), shared(texts)).split(draw.choices(range(3), k=12), 3):
            assert tree.shared == shared([texts[i] for i in tree.order])
