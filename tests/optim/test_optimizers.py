"""Optimizers on shards against the same in one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.testing._internal.common_utils import parametrize, subtest

import torch_5d as t5
from tests.invariant import InvariantTest, Layout, assert_copies_identical, layouts, share
from tests.tiny import batch, tiny
from torch_5d.core import compat
from torch_5d.optim import whole_matrices

UNEVEN = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 18, "head_dim": 2}
OTHER = {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "momentum": 0.8}


def case(name, family, layout, slow=False, **overrides):
    return subtest((family, layout, overrides), name, [pytest.mark.slow] * slow)


def groups(named):
    """Two groups of matrices, with different settings."""
    named = [(name, p) for name, p in named if p.ndim > 1]
    first = {"params": [p for name, p in named if "mlp" in name]}
    return [first, {"params": [p for name, p in named if "mlp" not in name], **OTHER}]


def matrices(state):
    """Views, with one for each expert, since torch's Muon takes no stack."""
    return [(name, x) for name, whole in state.items() for x in (whole if whole.ndim == 3 else [whole])]


class TestOptimizers(InvariantTest):
    world_size = 4

    @parametrize(
        "family,layout,overrides",
        [
            case("uneven_heads", "llama", Layout(tp=2), **UNEVEN),
            case("fused_with_copied_heads", "phi3", Layout(tp=4)),
            case("experts_cut_twice", "mixtral", Layout(ep=2, expert_tp=2)),
            case("replicas", "mixtral", Layout(dp_replicate=2, zero=2), slow=True),
            case("a_stage_without_blocks", "qwen3", Layout(pp=2, tp=2, stage_layers=[2, 0]), slow=True),
            case("transposed", "gpt2", Layout(tp=2, zero=0), slow=True),
            case("unsharded", "mixtral", Layout(zero=0, ep=2), slow=True),
            case("ranks_without_experts", "mixtral", Layout(ep=4, cp=2), slow=True, num_local_experts=3),
            case("dualpipe", "deepseek_v3", Layout(pp=2, ep=2, schedule="dualpipe"), slow=True),
        ],
    )
    def test_muon_equals_torchs(self, family, layout, overrides):
        """On the same gradients, since bf16 magnifies their rounding."""
        model = tiny(family, num_hidden_layers=2, **overrides)
        whole = {name: p.detach().clone() for name, p in model.named_parameters()}
        model, plain = layout.apply(model), matrices(whole)
        ours, theirs = (
            t5.Muon(groups(model.named_parameters()), lr=0.02),
            torch.optim.Muon(groups(plain), 0.02),
        )
        for seed in range(3):
            model.forward_backward(share(batch(seed), model))
            grads = t5.full_state_dict(model, grads=True)
            for (_, x), (_, grad) in zip(plain, matrices({name: grads[name] for name in whole}), strict=True):
                x.grad = grad
            with mock.patch.object(whole_matrices, "ROUND", 600):
                ours.step()
            theirs.step()
            model.zero_grad()
        state = t5.full_state_dict(model)
        self.assertEqual({name: state[name] for name in whole}, whole, rtol=0, atol=1e-6)
        assert_copies_identical(model)
        for p, kept in ours.state.items():
            momentum = kept["momentum_buffer"]
            self.assertEqual(
                (type(momentum), momentum.shape, momentum.placements), (DTensor, p.shape, p.placements)
            )

    @pytest.mark.slow
    @layouts(Layout(tp=2), Layout(zero=0))
    def test_muon_works_on_each_matrix_once_and_shares_them_evenly(self, layout):
        model = layout.apply(tiny("llama", num_hidden_layers=4))
        model.forward_backward(share(batch(), model))
        hidden = [p for name, p in model.named_parameters() if p.ndim == 2 and "layers" in name]
        with mock.patch.object(compat, "orthogonalise", wraps=compat.orthogonalise) as work:
            t5.Muon(hidden).step()
        counts = [None] * 4
        dist.all_gather_object(counts, work.call_count)
        self.assertEqual(counts, [7] * 4)

    def test_what_is_refused(self):
        model = Layout(tp=2).apply(tiny("llama", num_hidden_layers=1, **UNEVEN))
        model.forward_backward(share(batch(), model))
        foreign = distribute_tensor(torch.ones(4, 4), model.mesh["dp"])
        wrong = [
            lambda: t5.Muon(model.parameters()),
            lambda: t5.Muon([foreign]),
            lambda: t5.Muon([], ns_steps=100),
            lambda: torch.optim.Muon(p for p in model.parameters() if p.ndim == 2).step(),
            lambda: torch.optim.Adafactor(model.parameters()).step(),
        ]
        messages = [
            r"input_layernorm.weight has the shape \[18\]. Give it to another optimizer",
            "no parameter of a model from parallelize",
            "ns_steps=100",
            r"q_proj.weight, which is stored as \[24, 18\] but is \[18, 18\]. Use torch_5d.Muon",
            "Adafactor cannot step model.embed_tokens.weight, which is sharded",
        ]
        for make, message in zip(wrong, messages, strict=True):
            with self.assertRaisesRegex(ValueError, message):
                make()

    @pytest.mark.slow
    def test_torchs_muon_is_right_on_reordered_shards(self):
        steps = []
        for kind in (torch.optim.Muon, t5.Muon):
            model = Layout(tp=2).apply(tiny("phi3", num_hidden_layers=1))
            before = t5.full_state_dict(model)
            model.forward_backward(share(batch(), model))
            kind([p for name, p in model.named_parameters() if "proj" in name], lr=0.1).step()
            steps.append({name: x - before[name] for name, x in t5.full_state_dict(model).items()})
        for name, step in steps[1].items():
            self.assertLessEqual((steps[0][name] - step).norm(), 0.1 * step.norm(), name)  # bf16's rounding

    @pytest.mark.slow
    @parametrize("how", ["foreach", "fused"])
    def test_adamw_with_ranks_that_own_nothing(self, how):
        layout = Layout(pp=4, stage_layers=[2, 0, 0, 0], microbatches=2)
        model = tiny("mixtral", num_hidden_layers=2, **UNEVEN)
        plain, model = copy.deepcopy(model), layout.apply(model)
        optimizers = [
            torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, **{how: True}),
            torch.optim.AdamW(plain.parameters(), lr=1e-2, eps=1e-4),
        ]
        for seed in range(4):
            self.assert_step(model, plain, batch(seed))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        self.assertEqual(t5.full_state_dict(model), dict(plain.state_dict()), rtol=1e-4, atol=1e-5)

    @pytest.mark.long
    def test_torch_compile_around_the_model_and_the_step(self):
        model = tiny("llama", num_hidden_layers=1)
        plain, model = copy.deepcopy(model), Layout(tp=2).apply(model)
        ours, theirs = (torch.optim.SGD(one.parameters(), lr=0.1) for one in (model, plain))
        compiled, step = (torch.compile(x, backend="aot_eager") for x in (model, ours.step))
        for scale in (1.0, float("nan"), 0.5):
            with self.assertWarnsRegex(UserWarning, r"Use Plan\(compile=True\)"):
                (compiled(**share(batch(), model)).loss * scale).backward()
                step()
            if scale > 0:
                (plain(**batch()).loss * scale).backward()
                theirs.step()
            ours.zero_grad()
            theirs.zero_grad()
        self.assertEqual(t5.full_state_dict(model), dict(plain.state_dict()), rtol=1e-4, atol=1e-5)


def test_muon_on_plain_tensors_and_on_none():
    torch.manual_seed(0)
    whole = {"matrix": torch.randn(5, 3), "mlp": torch.randn(2, 3, 4)}
    twin = copy.deepcopy(whole)
    views = matrices(twin)
    optimizers = t5.Muon(groups(whole.items()), 0.1), torch.optim.Muon(groups(views), 0.1), t5.Muon([])
    for _ in range(2):
        grads = {name: torch.randn_like(x) for name, x in whole.items()}
        for (_, x), (_, grad) in zip(
            [*whole.items(), *views], [*grads.items(), *matrices(grads)], strict=True
        ):
            x.grad = grad
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(whole, twin, rtol=0, atol=0)
