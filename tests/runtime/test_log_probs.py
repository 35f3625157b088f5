"""Differentiable log-probabilities, their statistics, and what may happen before their backward pass."""

import copy
import warnings
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

import torch_5d as t5
from tests.context.test_lending import uneven
from tests.economies import small_sizes
from tests.invariant import (
    InvariantTest,
    Layout,
    assert_same_gradients,
    default_labels,
    gradients,
    layouts,
    plain_logits,
    plain_loss,
    share,
)
from tests.models import vision_zoo, zoo
from tests.models.vision_zoo import Documents
from tests.tiny import batch, packed, padded, tiny
from torch_5d.context import lending
from torch_5d.model import forward_backward_scores, token_scores
from torch_5d.runtime.lending import TRANSFER_PAIRS
from torch_5d.tensor.loss import STATISTICS


def plain_scores(model, rows, temperature=1.0):
    labels = (rows["labels"] if "labels" in rows else default_labels(rows))[:, 1:]
    logits = plain_logits(model, rows)[:, :-1] / temperature
    every = logits.log_softmax(-1)
    found = (
        every.gather(2, labels.clamp(min=0)[..., None])[..., 0],
        -(every.exp() * every).sum(-1),
        logits.argmax(-1) == labels,
        logits.mean(-1),
        (2 * every).logsumexp(-1),
    )
    return {name: F.pad(x * (labels != -100), (1, 0)) for name, x in zip(STATISTICS, found, strict=True)}


def sequence_loss(log_probs, entropy=None):
    """No sum over tokens, so that a token's gradient depends on its whole row."""
    return torch.tanh(log_probs.sum(1) / 20).sum() - (0 if entropy is None else 0.1 * entropy.square().sum())


class Checks:
    def assert_gradients(self, model, plain):
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))

    def check(self, plain, layout):
        model = layout.apply(copy.deepcopy(plain))
        for rows, temperature, bonus in (batch(), 1.0, False), (packed(), 0.7, True), (padded(), 2.0, False):
            expected = plain_scores(plain, rows, temperature)
            found = token_scores(
                model, share(rows, model), temperature=temperature, grad=True, stats=STATISTICS
            )
            self.assertEqual(
                {name: found[name] for name in STATISTICS}, share(expected, model), atol=2e-5, rtol=1e-5
            )
            for x, ranks in (found, 1), (expected, model.data_size):
                (sequence_loss(x["log_probs"], x["entropy"] if bonus else None) / ranks).backward()
            self.assert_gradients(model, plain)


class TestTwoRanks(Checks, InvariantTest):
    @layouts(
        Layout(),
        Layout(zero=1, microbatches=3, recompute="full"),
        Layout(cp=2),
        Layout(pp=2),
        Layout(pp=2, schedule="dualpipe"),
    )
    def test_values_and_gradients(self, layout):
        self.check(tiny("qwen3"), layout)

    def test_a_cut_vocabulary_with_a_cap(self):
        self.check(tiny("gemma2"), Layout(tp=2))

    def test_lists_and_a_rank_without_rows(self):
        plain, rows = tiny("llama"), [batch(rows=1), packed()]
        model = Layout().apply(copy.deepcopy(plain))
        log_probs, entropies = model.log_probs(share(rows, model), entropy=True, grad=True)
        sum(map(sequence_loss, log_probs, entropies)).backward()
        expected = [plain_scores(plain, one) for one in rows]
        sum(sequence_loss(x["log_probs"], x["entropy"]) / 2 for x in expected).backward()
        self.assert_gradients(model, plain)

    def test_one_microbatch_without_a_pipeline_repeats_only_the_head(self):
        model, rows = Layout().apply(tiny("llama")), {"input_ids": batch()["input_ids"]}
        with FlopCounterMode(display=False) as fused:
            model.forward_backward(rows)
        with FlopCounterMode(display=False) as apart:
            model.log_probs(rows, grad=True).sum().backward()
        self.assertEqual(apart.get_total_flops() - fused.get_total_flops(), 2 * (8 * 10) * 16 * 37)

    @layouts(Layout(recompute="full"), Layout(pp=2))
    def test_backward_sees_the_adapters_and_dropout_of_its_call(self, layout):
        config = peft.LoraConfig(r=2, init_lora_weights=False, lora_dropout=0.3, target_modules=["q_proj"])
        torch.manual_seed(0)
        adapted, grads = peft.get_peft_model(tiny("llama"), config).train(), []
        for disturbed in False, True:
            model = layout.apply(own := copy.deepcopy(adapted))
            loss = sequence_loss(model.log_probs(rows := share(batch(), model), grad=True))
            if disturbed:
                with own.disable_adapter():
                    model.log_probs(rows)
                model.eval()
            loss.backward()
            grads.append(t5.full_state_dict(model, grads=True))
        self.assertGreater(assert_same_gradients(*grads), 0)

    @layouts(Layout(ep=2), Layout(pp=2))
    def test_the_balance_loss_and_bias_are_those_of_forward_backward(self, layout):
        layout = Layout(**layout.settings, routing=t5.Routing(balance_loss=0.1, bias_rate=0.05))
        fused, model = (layout.apply(tiny("deepseek_v3")) for _ in range(2))
        fused.forward_backward(rows := share(batch(), model))
        total = model.log_probs(rows, grad=True).sum() * model.data_size / model.metrics["tokens"]
        self.assertEqual(model.metrics["balance_loss"], fused.metrics["balance_loss"])
        (model.metrics["balance_loss"] - total).backward()
        assert_same_gradients(*(t5.full_state_dict(x, grads=True) for x in (model, fused)))
        self.assertEqual(t5.full_state_dict(model), t5.full_state_dict(fused))

    @layouts(Layout(tp=2), Layout(pp=2))
    def test_the_fused_step_gives_statistics(self, layout):
        model = layout.apply(copy.deepcopy(plain := tiny("granite")))
        loss, found = forward_backward_scores(model, batch(), stats=STATISTICS)
        self.assertEqual(found, expected := plain_scores(plain, batch()), atol=2e-5, rtol=1e-5)
        (mean := -expected["log_probs"].sum() / model.metrics["tokens"]).backward()
        self.assertEqual(loss, mean)
        self.assert_gradients(model, plain)

    def test_a_table_of_ones_own_without_a_pipeline(self):
        with self.folder() as folder:
            (table := folder / f"{self.rank}.csv").write_text("0F0,1F0,0F1,1F1,1B0,0B0,1I1,0B1,1W1")
            torch.distributed.barrier()
            model = Layout(schedule=str(table.with_stem("0"))).apply(copy.deepcopy(plain := tiny("llama")))
        rows = share(batch(), model)
        (sequence_loss(model.log_probs(rows, grad=True)) + model(**rows).loss).backward()
        (sequence_loss(plain_scores(plain, batch())["log_probs"]) / 2 + plain_loss(plain, batch())).backward()
        self.assert_gradients(model, plain)

    def test_mistakes(self):
        model = Layout(pp=2).apply(tiny("llama"))
        with self.assertRaisesRegex(ValueError, "temperature=0 cannot divide logits"):
            model.log_probs(batch(), temperature=1 - self.rank)
        self.assertFalse(model.log_probs(batch()).requires_grad)
        with torch.no_grad():
            self.assertFalse(model.log_probs(batch(), grad=True).requires_grad)
        model.log_probs(batch(), grad=True).sum().backward()
        stale = model.log_probs(batch(), grad=True).sum()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        with self.assertRaisesRegex(RuntimeError, "before the optimizer's step"):
            stale.backward()


@pytest.mark.slow
class TestWithOtherFeatures(Checks, InvariantTest):
    """The pass before the user's `backward()` and the one inside it must make the same choices."""

    def assert_exact(self, plain, layout, rows):
        with warnings.catch_warnings(action="ignore"):
            model = layout.apply(copy.deepcopy(plain))
        sequence_loss(model.log_probs(share(rows, model), grad=True)).backward()
        (sequence_loss(plain_scores(plain, rows)["log_probs"]) / model.data_size).backward()
        self.assert_gradients(model, plain)

    @parametrize(
        "name, layout",
        [
            ("qwen3_vl", Layout(cp=2, microbatches=2, recompute="full")),
            ("qwen3_vl", Layout(pp=2)),
            ("gemma3", Layout(microbatches=2)),
        ],
        name_fn=lambda name, layout: f"{name}_{layout}",
    )
    def test_images(self, name, layout):
        plain = vision_zoo.build(name)
        documents, model = Documents(plain, [[2], [1], [0], [0]]), layout.apply(copy.deepcopy(plain))
        found = model.log_probs(documents.batch(model.data_rank, model.data_size), grad=True)
        (-found.sum() * model.data_size / model.metrics["tokens"]).backward()
        assert_same_gradients(t5.full_state_dict(model, grads=True), documents.reference(plain)[1])

    @layouts(Layout(cp=2, microbatches=2), Layout(pp=2))
    def test_recurrent_layers_and_a_shared_prompt(self, layout):
        ids = 3 + batch(rows=4, vocabulary=80)["input_ids"]
        ids[1:, :6] = ids[0, :6]
        self.assert_exact(zoo.build("qwen3_5_text").train(), layout, {"input_ids": ids})

    def test_lent_heads(self):
        spy = mock.Mock(wraps=lending.forward)
        with mock.patch.dict(TRANSFER_PAIRS, cpu=0), mock.patch.object(lending, "forward", spy):
            self.assert_exact(tiny("llama"), Layout(microbatches=2, recompute="full"), uneven(62, 62, 3, 4))
        spy.assert_called()

    @layouts(Layout(microbatches=3), Layout(cp=2, recompute="selective"), Layout(pp=2, microbatches=4))
    def test_offloading_and_tiles(self, layout):
        layout = Layout(**layout.settings, offload_activations=True, offload_weights=True)
        with small_sizes() as seen:
            self.assert_exact(tiny("qwen3", num_hidden_layers=4), layout, packed(rows=8))
        self.assertTrue(self.rank or seen["offloaded"])


class TestFourRanks(Checks, InvariantTest):
    world_size = 4

    @layouts(Layout(pp=2, ep=2, schedule="zb-v"), Layout(cp=2, tp=2, ep=2))
    def test_experts(self, layout):
        self.check(tiny("mixtral"), layout)
