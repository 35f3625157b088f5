"""Repacked random batches give what the plain model gives on the rows as they were passed."""

import copy

import pytest
from torch.testing._internal.common_utils import parametrize

import torch_5d as t5
from tests.invariant import InvariantTest, Layout, assert_same_gradients, gradients
from tests.runtime.repack import batches
from tests.runtime.repack.batches import uncompiled
from tests.tiny import tiny

BALANCE = 0.3
# Windows, learned positions, experts, and MLA with experts. A balance loss keeps a row's documents together.
MODELS = {
    "llama": ("llama", None),
    "windows": ("mistral", None),
    "learned": ("gpt2", None),
    "experts": ("mixtral", None),
    "balanced": ("mixtral", t5.Routing(balance_loss=BALANCE)),
    "mla": ("deepseek_v3", t5.Routing(balance_loss=BALANCE)),
}


def cases(*pairs):
    return parametrize("kind,layout", pairs, name_fn=lambda kind, layout: f"{kind}_{layout}")


class RepackedTest(InvariantTest):
    def assert_exact(self, kind, layout, seeds, saving=0.2):
        family, routing = MODELS[kind]
        plain = tiny(family, num_hidden_layers=2)
        parallel = Layout(**layout.settings, routing=routing).apply(copy.deepcopy(plain))
        given = computed = 0
        for seed in seeds:
            everyone = [batches.drawn(seed, rank) for rank in range(parallel.data_size)]
            own = [part.batch for part in everyone[parallel.data_rank]]
            own = own if len(own) > 1 else own[0]
            by_rank = [[batches.expected(plain, part) for part in parts] for parts in everyone]
            loss, tokens, _, load, balance = zip(*(part for parts in by_rank for part in parts), strict=True)
            loss, balance = (sum(x) / max(sum(tokens), 1) for x in (loss, balance))
            balance = balance * BALANCE if routing else 0.0
            (loss + balance).backward()

            note = f"seed {seed}"
            found = parallel.forward_backward(own, loss_fn=batches.loss_fn)
            metrics = parallel.metrics
            self.assertEqual(found, loss.detach(), rtol=1e-5, atol=1e-5, msg=note)
            assert_same_gradients(t5.full_state_dict(parallel, grads=True), gradients(plain))
            self.assertEqual(metrics["tokens"], sum(tokens), msg=note)
            self.assertEqual(metrics["balance_loss"], balance, rtol=1e-5, atol=1e-6, msg=note)
            self.assertEqual(metrics.get("expert_load", 0), sum(load), msg=note)
            if seed % 2:
                found = parallel.evaluate(own, loss_fn=batches.loss_fn)
                self.assertEqual(found, loss.detach(), rtol=1e-5, atol=1e-5, msg=note)
            log_probs = [part.log_probs for part in by_rank[parallel.data_rank]]
            log_probs = log_probs if len(log_probs) > 1 else log_probs[0]
            self.assertEqual(parallel.log_probs(own), log_probs, rtol=1e-4, atol=1e-5, msg=note)
            parallel.zero_grad()
            plain.zero_grad()
            given += sum(part.owners.numel() for parts in everyone for part in parts)
            computed += metrics["computed_tokens"]
        self.assertLess(computed, (1 - saving) * given)


class TestOneRank(RepackedTest):
    world_size = 1

    @parametrize("kind", MODELS)
    def test_random_batches(self, kind):
        start = 12 * list(MODELS).index(kind)
        self.assert_exact(kind, Layout(), range(start, start + 6))
        self.assert_exact(kind, Layout(microbatches=3, recompute="selective"), range(start + 6, start + 12))

    @parametrize("kind", ["windows", "balanced"])
    def test_rows_that_are_lengthened_for_the_compiler(self, kind):
        with uncompiled():
            self.assert_exact(kind, Layout(compile=True, microbatches=2), range(8), saving=0)

    @pytest.mark.long
    @parametrize("kind", MODELS)
    def test_many_random_batches(self, kind):
        for microbatches in (1, 2, 4):
            self.assert_exact(
                kind, Layout(microbatches=microbatches), range(100 * microbatches, 100 * microbatches + 60)
            )


class TestEachDimension(RepackedTest):
    world_size = 2

    @cases(
        ("windows", Layout(cp=2)),
        ("learned", Layout(tp=2)),
        ("llama", Layout(pp=2)),
        ("mla", Layout(dp=2, ep=2, microbatches=2)),
    )
    def test_random_batches(self, kind, layout):
        self.assert_exact(kind, layout, range(1, 5))

    @pytest.mark.slow
    @cases(
        ("mla", Layout(cp=2, context="all-gather", recompute="full")),
        ("learned", Layout(cp=2, context="ulysses")),
        ("balanced", Layout(tp=2, ep=2)),
        ("balanced", Layout(tp=2, sequence_parallel=False, microbatches=2)),
        ("windows", Layout(tp=2, microbatches=3)),
        ("balanced", Layout(pp=2, schedule="zb-v")),
        ("windows", Layout(pp=2, schedule="dualpipe-v")),
        ("learned", Layout(pp=2, chunks=2, microbatches=3)),
        ("experts", Layout(dp=2, ep=2, zero=1, microbatches=3)),
        ("windows", Layout(dp=2, zero=3, microbatches=4)),
    )
    def test_more_layouts(self, kind, layout):
        self.assert_exact(kind, layout, range(6, 12))


@pytest.mark.long
class TestFiveDimensions(RepackedTest):
    world_size = 16

    @cases(
        ("mla", Layout(pp=2, dp=2, cp=2, tp=2, ep=2, microbatches=2)),
        ("experts", Layout(pp=2, dp=2, cp=2, tp=2, ep=4, microbatches=3, zero=3, recompute="selective")),
        ("windows", Layout(pp=2, dp=2, cp=2, tp=2, microbatches=2)),
        ("learned", Layout(pp=2, dp=2, cp=2, tp=2, microbatches=2)),
    )
    def test_random_batches(self, kind, layout):
        self.assert_exact(kind, layout, range(1, 5))
