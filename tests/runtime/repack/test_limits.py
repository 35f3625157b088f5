"""What cannot be repacked exactly runs as given, and the model says why."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torch_5d as t5
from tests import plain
from tests.invariant import (
    InvariantTest,
    Layout,
    assert_same_gradients,
    default_labels,
    gradients,
    plain_loss,
)
from tests.models import zoo
from tests.models.test_auxiliary import mtp_loss, with_mtp
from tests.runtime.repack.batches import answers, packed_rows, uncompiled
from tests.runtime.test_compiled import traced
from tests.tiny import packed, padded, tiny
from torch_5d.health.straggler import StragglerDetector
from torch_5d.runtime.stage import Stage

BATCH = answers(2, 3, prompt=8, answer=4) | {"attention_mask": torch.ones(6, 12, dtype=torch.long)}
BATCH["attention_mask"][:2, -2:], BATCH["labels"][:2, -2:] = 0, -100
GIVEN, PACKED, SHARED = 6 * 12, 6 * 11 - 4, 2 * 8 + 6 * 3 - 4


def step(parallel, model, batch=BATCH):
    """The tokens that it computes, to the plain `model`'s gradients, and what it says of repacking."""
    parallel.forward_backward(batch)
    if model is not None:
        plain_loss(model, batch).backward()
        assert_same_gradients(t5.full_state_dict(parallel, grads=True), gradients(model))
        model.zero_grad()
    parallel.zero_grad()
    said = [line.removeprefix("  repack: ") for line in str(parallel).splitlines() if "  repack: " in line]
    return parallel.metrics["computed_tokens"], "".join(said)


def test_the_plan_turns_it_off(alone):
    model = tiny("llama")
    assert step(alone(copy.deepcopy(model)), model) == (SHARED, "")
    assert step(alone(copy.deepcopy(model), repack=False), model) == (GIVEN, "")


@pytest.mark.parametrize("settings", [("llama", {"attention_dropout": 0.1}), ("gpt2", {"embd_pdrop": 0.1})])
def test_rows_draw_their_own_dropout(alone, settings):
    model = tiny(settings[0], **settings[1])
    parallel = alone(copy.deepcopy(model))
    assert step(parallel, None) == (
        PACKED,
        "no prefix is shared, because in training each row draws its own dropout",
    )
    parallel.log_probs(BATCH)
    assert parallel.metrics["computed_tokens"] == SHARED
    assert step(parallel.eval(), model.eval()) == (SHARED, "")


def test_a_capacity_limit_sees_the_rows_as_given(alone):
    computed, said = step(alone(tiny("mixtral"), routing=t5.Routing(capacity_factor=1.0)), None)
    assert computed == GIVEN and "capacity_factor" in said


def test_a_hook_sees_the_rows_as_given_until_it_is_removed(alone):
    model = tiny("llama")
    parallel = alone(copy.deepcopy(model))
    handles = [
        x.model.layers[1].register_forward_hook(lambda _, __, y: y * torch.linspace(1, 2, y.size(1))[:, None])
        for x in (parallel, model)
    ]
    assert step(parallel, model) == (
        GIVEN,
        "rows run as given, because model.layers.1 has a forward hook, which expects them",
    )
    for handle in handles:
        handle.remove()
    assert step(parallel, model) == (SHARED, "")


def test_rotary_tables_stretch_as_for_the_rows_as_given(alone):
    """The longest position is a tail's, which is not computed. In a list each entry has its own."""
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny("llama", max_position_embeddings=6, rope_parameters=rope)
    parallel, short = alone(copy.deepcopy(model)), {key: x[:, :10] for key, x in BATCH.items()}
    assert step(parallel, copy.deepcopy(model)) == (SHARED, "")
    assert step(parallel, model, [short, BATCH]) == (2 * 8 + 6 + SHARED, "")


class Placed(plain.Net):
    def forward(self, ids, position_ids=None):
        places = torch.arange(ids.size(1)).expand_as(ids) if position_ids is None else position_ids
        turn = torch.cos(places[:, None, :, None] * torch.arange(plain.HEAD, device=ids.device) / 3)
        return self.head(self.norm(self.body(self.entry(ids, places), turn)))

    def entry(self, ids, places):
        return self.tokens(ids) + self.places(places)


class Bounded(Placed):
    def entry(self, ids, places):
        assert ids.size(1) <= 16
        return super().entry(ids, places)


class Shifted(Placed):
    def entry(self, ids, places):
        return F.pad(x := super().entry(ids, places), (0, 0, 1, -1)) + x


class Dropping(Placed):
    def entry(self, ids, places):
        return F.dropout(super().entry(ids, places), 1e-9, self.training)


class Counting(plain.Block):
    def forward(self, x, turn):
        return super().forward(x + torch.arange(x.size(1))[:, None] / 8, turn)


class Recurrent(plain.Block):
    def forward(self, x, turn):
        return super().forward(x + x.cumsum(1) / 8, turn)


class Looking(plain.Block):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.attention.attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


@pytest.mark.parametrize(
    ("kind", "block", "computed", "reason"),
    [
        (Placed, plain.Block, SHARED, ""),
        (Dropping, plain.Block, PACKED, "dropout"),
        (plain.Net, plain.Block, GIVEN, "takes no position_ids"),
        (Bounded, plain.Block, GIVEN, "limit a row's length"),
        (Shifted, plain.Block, GIVEN, "mixes tokens before its blocks"),
        (Placed, Counting, GIVEN, "blocks.0 takes a token's position from its place"),
        (Placed, Recurrent, GIVEN, "mixes tokens outside attention"),
        (Placed, Looking, GIVEN, "not causal"),
    ],
)
def test_a_model_of_ones_own_is_tried(alone, kind, block, computed, reason):
    model = plain.net(kind, block=block)
    batch = {key: x for key, x in BATCH.items() if key != "attention_mask"}
    found, said = step(alone(copy.deepcopy(model), plain.spec()), model, batch)
    assert found == computed and reason in said and bool(said) == bool(reason)


@pytest.mark.parametrize(("model_type", "computed"), [("olmo2", SHARED), ("bloom", GIVEN)])
def test_a_derived_spec_is_tried(alone, model_type, computed):
    model = zoo.build(model_type)
    found, said = step(alone(copy.deepcopy(model)), model)
    assert found == computed and bool(said) == (computed == GIVEN)


def test_attention_both_ways_keeps_its_tails(alone):
    model = tiny("llama", is_causal=False)
    assert step(alone(copy.deepcopy(model)), model) == (
        GIVEN,
        "rows run as given, because its attention is not causal",
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_further_tokens_are_predicted_within_their_document(alone, compiled):
    """In a list, whose entries are repacked together."""
    model, entries = with_mtp("llama", depth=2), [padded(), packed(), padded(1)]
    with uncompiled():
        parallel = alone(copy.deepcopy(model), compile=compiled)
        parallel.forward_backward(entries)
    counts = [int((default_labels(entry) != -100).sum()) for entry in entries]
    further = sum(mtp_loss(model, entry) * n for entry, n in zip(entries, counts, strict=True)) / sum(counts)
    (plain_loss(model, entries) + further).backward()
    assert_same_gradients(t5.full_state_dict(parallel, grads=True), gradients(model))
    assert parallel.metrics["computed_tokens"] < 3 * 4 * 13


@pytest.mark.parametrize("microbatches", [1, 3])
def test_gradients_of_log_probs_meet_in_a_shared_prefix(alone, microbatches):
    model, ids = tiny("llama"), BATCH["input_ids"]
    parallel = alone(copy.deepcopy(model), microbatches=microbatches)
    expected = -F.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none")
    for found in (expected, parallel.log_probs({"input_ids": ids}, grad=True)[:, 1:]):
        F.logsigmoid(found.sum(1).diff()).sum().backward()
    assert_same_gradients(t5.full_state_dict(parallel, grads=True), gradients(model))
    assert parallel.metrics["computed_tokens"] == 2 * 8 + 6 * 3


def test_a_batch_with_no_labels_computes_nothing(alone):
    parallel = alone(tiny("llama"), microbatches=2)
    assert parallel.forward_backward(BATCH | {"labels": torch.full((6, 12), -100)}) == 0
    assert (parallel.metrics["computed_tokens"], parallel.metrics["imbalance"]) == (0, 1.0)
    assert all(not x.any() for x in t5.full_state_dict(parallel, grads=True).values())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_compiled_blocks_serve_any_tree_with_two_graphs(alone, family):
    model, documents = tiny(family, num_hidden_layers=1), packed_rows([[5, 30, 7], [21, 21]])
    documents["input_ids"][1, :21] = documents["input_ids"][0, 5:26]  # Or the rows would stay as they are.
    with traced() as graphs:
        parallel = alone(copy.deepcopy(model), compile=True)
        for batch in (BATCH, answers(3, 4), answers(1, 5), documents, answers(5, 3)):
            step(parallel, model, batch)
    assert len(graphs) == 2


def test_a_rank_with_more_tokens_is_not_taken_for_slow():
    waited = iter([0.0, -3.0, -6.0])  # Each call adds 3 s of work.
    detector = StragglerDetector(mock.Mock(seconds=lambda: next(waited)), [1.0])
    detector.busy()
    for own, seconds in ((2, 1.0), (0, 3.0)):
        detector.expect([5, 10, 30], own)
        assert round(detector.busy()) == seconds


class TestTwoRanks(InvariantTest):
    def test_a_hook_on_one_rank_holds_for_all_that_share_its_batch(self):
        for layout in (Layout(tp=2), Layout(pp=2, microbatches=1)):
            plain_model, shapes = tiny("llama"), set()
            parallel = layout.apply(copy.deepcopy(plain_model))
            if self.rank == 0:
                parallel.model.layers[0].register_forward_hook(lambda _, __, y, to=shapes: to.add(len(y)))
            self.assertEqual(step(parallel, plain_model)[0], GIVEN)
            self.assertEqual(shapes, {6} if self.rank == 0 else set())

    def test_a_hook_on_a_later_stage_alone_must_treat_tokens_alike(self):
        plain_model = tiny("llama")
        parallel = Layout(pp=2, microbatches=1).apply(copy.deepcopy(plain_model))
        for model in (plain_model, parallel)[: 1 + self.rank]:
            model.model.layers[2].register_forward_hook(lambda _, __, y: 2 * y)
        self.assertEqual(step(parallel, plain_model)[0], SHARED)
        if self.rank == 1:
            parallel.model.layers[2].register_forward_hook(lambda _, __, y: y.cumsum(1))
        with self.assertRaisesRegex(ValueError, "Register it on all ranks"):
            parallel.forward_backward(BATCH)

    def test_data_ranks_fill_as_many_microbatches_as_any_needs(self):
        parallel = Layout(dp=2, microbatches=4).apply(tiny("llama"))
        ids, real = torch.arange(8)[:, None].expand(8, 16), torch.arange(16) < (7 if self.rank else 3)
        with mock.patch.object(Stage, "forward", autospec=True, side_effect=Stage.forward) as forward:
            parallel.forward_backward({"input_ids": ids, "attention_mask": real.long().expand(8, -1)})
        shapes = [tuple(micro.rows.ids.shape) for micro in forward.call_args.args[0].context.micros]
        self.assertEqual(shapes, [(4, 6 if self.rank else 2)] * 2)
        self.assertEqual((forward.call_count, parallel.metrics["microbatches"]), (2, 4))

    def test_imbalance_is_the_busiest_ranks_work_over_the_mean(self):
        parallel = Layout(dp=2).apply(tiny("llama"))
        parallel.evaluate(packed_rows([[9] * (3 if self.rank else 1)]))
        self.assertEqual(parallel.metrics["computed_tokens"], 4 * 9)
        self.assertEqual(parallel.metrics["imbalance"], 1.5)

        found = []
        for repack in (False, True):
            parallel = Layout(cp=2, repack=repack).apply(tiny("llama"))
            parallel.evaluate(packed_rows([[16] * 8 + [256] + [16] * 8]))
            found.append(parallel.metrics["imbalance"])
        self.assertTrue(found[0] > 1.3 and found[1] < 1.03, found)
