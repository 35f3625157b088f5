"""Faults that every rank hears of and lives through."""

import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.common_utils import parametrize, subtest

import torch_5d as t5
from tests.invariant import InvariantTest, Layout, layouts, share
from tests.tiny import batch, tiny
from torch_5d.core.comm import consistency
from torch_5d.core.comm.rank_errors import RankError
from torch_5d.model import state_of

DIFFERENT = [
    "plan.microbatches is 2 on ranks 0-1, 3 but 3 on rank 2. Pass the same on all ranks.",
    "plan.ep is 1 on ranks 0-1, 3 but 3 on rank 2. Pass the same on all ranks. On rank 2: ep=3 does not",
    "the mesh is dp=2 x tp=2 on ranks 0-1, 3 but pp=2 x dp=2 on rank 2.",
    "config.rms_norm_eps is 1e-06 on ranks 0-1, 3 but 0.1 on rank 2.",
    "lm_head.weight is [37, 16] float32 on ranks 0-1, 3 but [37, 16] float32 frozen on rank 2.",
    "dp is 1 on ranks 0-1, 3 but 2 on rank 2; cp is 1 on ranks 0-1, 3 but 2 on rank 2; tp is 4 on",
]


def spoil(logits, targets):
    """A finite loss with a gradient of NaN, on the last rank only."""
    losses = F.cross_entropy(logits, targets, reduction="none")
    return losses + (logits[:, 0] * 0).sqrt() if dist.get_rank() == 3 else losses


class TestChecks(InvariantTest):
    world_size = 4

    def refusal(self, make, kind=t5.PlanError):
        with self.assertRaises(kind) as caught:
            make()
        return str(caught.exception)

    def test_different_arguments(self):
        mesh, other, odd = t5.init_mesh(tp=2), t5.init_mesh(pp=2), self.rank == 2
        model, frozen = tiny("llama"), tiny("llama")
        frozen.lm_head.requires_grad_(not odd)
        wrong = [
            lambda: t5.parallelize(model, mesh, t5.Plan(microbatches=2 + odd)),
            lambda: t5.parallelize(model, mesh, t5.Plan(ep=3 if odd else 1)),
            lambda: t5.parallelize(model, other if odd else mesh),
            lambda: t5.parallelize(tiny("llama", rms_norm_eps=0.1) if odd else model, mesh),
            lambda: t5.parallelize(frozen, mesh),
            lambda: t5.init_mesh(cp=2) if odd else t5.init_mesh(tp=4),
        ]
        for make, expected in zip(wrong, DIFFERENT, strict=True):
            self.assertIn(f" with different arguments: {expected}", self.refusal(make))
        self.assert_matches_one_process(model, Layout(tp=2), [batch()])

    @pytest.mark.slow
    @mock.patch.object(consistency, "PATIENCE", 0.3)
    def test_a_refused_rank_that_is_early_or_alone(self):
        mesh, model = t5.init_mesh(), tiny("llama")
        if self.rank == 1:
            self.assertIn("ep=3 does not", self.refusal(lambda: t5.parallelize(model, mesh, t5.Plan(ep=3))))
        dist.barrier()
        if self.rank != 1:
            message = self.refusal(lambda: t5.parallelize(model, mesh))
            self.assertRegex(message, "plan.ep is (1|3) on rank .* On rank 1: ep=3 does not")
        dist.barrier()
        self.assert_matches_one_process(model, Layout(), [batch()])

    @pytest.mark.slow
    def test_a_rank_that_never_comes(self):
        mesh, model = t5.init_mesh(), tiny("llama")
        dist.barrier()
        if self.rank != 2:
            message = self.refusal(lambda: t5.parallelize(model, mesh, t5.Plan(timeout=3)), RankError)
            self.assertIn("Rank 2 did not reach parallelize within 3 s", message)
        dist.barrier()

    @pytest.mark.slow
    @layouts(Layout(tp=2), Layout(pp=4))
    def test_batches_that_differ_in_what_scales_the_loss(self, layout):
        model, odd = layout.apply(tiny("llama", num_hidden_layers=1)), float(self.rank == 3)
        changes = [{"loss_weights": torch.ones(8, 11) + odd}, {"extras": {"x": torch.zeros(8, 11, 2) + odd}}]
        calls = [(batch() | change, None) for change in changes] + [(batch(), 10 + odd)]
        for rows, tokens in calls:
            with self.assertRaisesRegex(ValueError, "passed different batches: ranks [02] and 3"):
                model.forward_backward(rows, tokens=tokens)

    @parametrize(
        "layout,clips",
        [
            subtest((Layout(zero=0), True), "clipped"),
            subtest((Layout(pp=2, ep=2, schedule="dualpipe"), False), "unclipped", [pytest.mark.slow]),
        ],
    )
    def test_a_non_finite_step_leaves_no_trace(self, layout, clips):
        def train(spoilt):
            routing = t5.Routing(bias_rate=0.1)
            model = Layout(**layout.settings, routing=routing).apply(tiny("mixtral", num_hidden_layers=2))
            optimizer, skipped = torch.optim.AdamW(model.parameters(), lr=0.01), []
            for seed, loss_fn in [(0, None), *spoilt, (1, None)]:
                model.forward_backward(share(batch(seed), model), loss_fn=loss_fn)
                if clips:
                    self.assertEqual(bool(model.clip_grad_norm_(1.0).isfinite()), loss_fn is None)
                optimizer.step()
                optimizer.zero_grad()
                skipped.append(model.metrics["skipped"])
            return t5.full_state_dict(model), skipped

        with self.assertWarnsRegex(UserWarning, "not finite after call 2, so all ranks skip this step"):
            state, skipped = train([(5, spoil)])
        self.assertEqual(skipped, [False, True, False])
        self.assertEqual(state, train([])[0], rtol=0, atol=0)

    def test_an_early_call_spoils_the_step_and_so_does_the_user(self):
        model = Layout(pp=2, routing=t5.Routing(bias_rate=0.1)).apply(tiny("mixtral", num_hidden_layers=2))
        before, optimizer = t5.full_state_dict(model), torch.optim.SGD(model.parameters(), lr=0.1)
        with self.assertWarnsRegex(UserWarning, "skip this step"):
            for loss_fn in (spoil, None):
                model.forward_backward(share(batch(), model), loss_fn=loss_fn, tokens=100)
            optimizer.step()
            model.forward_backward(share(batch(), model))
            if self.rank == 0:
                next(model.parameters()).grad.to_local()[0] = float("inf")
            self.assertEqual(model.clip_grad_norm_(1.0).item(), float("inf"))
            optimizer.step()
        self.assertEqual(t5.full_state_dict(model), before, rtol=0, atol=0)

    def test_the_models_own_call_is_guarded_unless_the_plan_says_not(self):
        for skips in (True, False):
            model = Layout(skip_nonfinite=skips).apply(tiny("llama", num_hidden_layers=1))
            (model(**batch()).loss * (float("nan") if self.rank == 1 else 1)).backward()
            with warnings.catch_warnings(action="ignore"):
                torch.optim.SGD(model.parameters(), lr=0.1).step()
            self.assertEqual(all(x.isfinite().all() for x in t5.full_state_dict(model).values()), skips)

    @pytest.mark.slow
    @parametrize(
        "case",
        [
            (Layout(zero=0), "lm_head.weight", "rank 3 against ranks 0-2"),
            (Layout(tp=2), "model.norm.weight", "rank 3 against rank 1"),
            (Layout(tp=4), "model.layers.0.self_attn.k_proj.weight", "rank 3 against rank 2"),
            (Layout(dp_replicate=2, ep=2), "model.layers.1.mlp.experts.down_proj", "rank 3 against rank 1"),
            (Layout(pp=2), "model.layers.1.mlp.gate.e_score_correction_bias", "rank 3 against rank 2"),
        ],
        name_fn=lambda case: str(case[0]),
    )
    def test_one_flipped_bit_in_a_copy(self, case):
        layout, name, ranks = case
        layout = Layout(**layout.settings, compare_every=2, routing=t5.Routing(bias_rate=0.1))
        model = layout.apply(tiny("mixtral", num_hidden_layers=2))
        state_of(model).calls = 2
        model.forward_backward(share(batch(), model))
        if self.rank == 3:
            tensor = model.state_dict()[name]
            getattr(tensor, "to_local", tensor.detach)().view(-1).view(torch.int32)[3] ^= 2**12
        model.forward_backward(share(batch(), model))
        with self.assertRaisesRegex(RankError, f"The copies of {name} differ after 4 calls: {ranks}. Memory"):
            model.forward_backward(share(batch(), model))

    @pytest.mark.slow
    @parametrize(
        "layout,place",
        [
            subtest((Layout(tp=2), "block"), "tp"),
            subtest((Layout(zero=0), "loader"), "loader"),
            subtest((Layout(pp=4, stage_layers=[1] * 4, microbatches=1), "block"), "pp"),
        ],
    )
    def test_a_slow_rank_is_named(self, layout, place):
        model = tiny("llama", num_hidden_layers=4)
        layer, pause = model.model.layers[2], lambda *_: time.sleep(0.4 * (self.rank == 2))
        model = layout.apply(model)
        if place == "block":
            layer.register_forward_hook(pause)
        with self.assertWarnsRegex(UserWarning, "Rank 2 is slow"):
            for _ in range(5):
                if place == "loader":
                    pause()
                model.forward_backward(share(batch(), model))
        self.assertEqual(model.metrics["slow_rank"], 2)

    def test_copies_of_fused_heads_and_scalars_raise_no_false_alarm(self):
        model = tiny("phi3", num_key_value_heads=1, num_hidden_layers=1)
        model.model.layers[0].unused = torch.nn.Parameter(torch.tensor(2.0))
        self.assert_matches_one_process(model, Layout(tp=2, compare_every=1))
