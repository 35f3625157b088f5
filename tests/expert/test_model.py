import contextlib
import copy

import torch
from torch import nn
from torch.testing._internal.common_utils import parametrize
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

import torch_5d as t5
from tests import plain
from tests.invariant import InvariantTest, Layout, layouts, plain_logits, share
from tests.tiny import batch, padded, tiny


def routers(model):
    return [module for name, module in model.named_modules() if name.endswith((".gate", ".router"))]


@contextlib.contextmanager
def unwritten_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class DroppingRouter(MixtralTopKRouter):
    def forward(self, x):
        logits, weights, index = super().forward(x)
        return logits, weights, index.masked_fill(weights < 0.4, self.num_experts)


class Switch(nn.Module):
    """Experts as separate modules, of which a rank may use only some."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(plain.WIDTH, plain.WIDTH) for _ in range(8))

    def forward(self, x):
        choice, out = x[..., :8].argmax(-1), torch.zeros_like(x)
        for expert in choice.unique().tolist():
            out[choice == expert] = self.experts[expert](x[choice == expert])
        return out


class TestExperts(InvariantTest):
    world_size = 4

    @layouts(
        Layout(ep=4),
        Layout(ep=4, ranks_per_node=2),
        Layout(ep=2, expert_tp=2, ranks_per_node=2),
        Layout(ep=2, zero=0),
        Layout(expert_tp=4),
        Layout(tp=2, ep=4, recompute="selective"),
        Layout(tp=2, ep=2, expert_tp=2, recompute="full"),
        Layout(tp=4, ep=2, sequence_parallel=False),
        Layout(cp=2, tp=2, ep=4),
        Layout(dp_replicate=2, ep=2),
    )
    def test_folding(self, layout):
        self.assert_matches_one_process(tiny("deepseek_v3"), layout, [batch(0), batch(1)])

    @parametrize("experts", [2, 5, 6])
    @layouts(Layout(), Layout(ep=4), Layout(ep=2), Layout(ep=2, expert_tp=2))
    def test_experts_that_do_not_divide(self, experts, layout):
        model = tiny("mixtral", num_local_experts=experts, intermediate_size=7, num_hidden_layers=2)
        self.assert_matches_one_process(model, layout, [batch(0), batch(1)])

    def test_ranks_with_different_numbers_of_tokens(self):
        model = tiny("mixtral")
        reference, parts = copy.deepcopy(model), [batch(i, rows=i, length=3 + 2 * i) for i in range(4)]
        model = Layout(ep=4, microbatches=2).apply(model)
        self.assert_step(model, reference, parts[1:], own=parts[self.rank])

    @layouts(Layout(ep=2), Layout(ep=4, ranks_per_node=2))
    def test_every_token_to_one_expert(self, layout):
        model = tiny("deepseek_v3", n_group=1, topk_group=1, num_experts_per_tok=1, norm_topk_prob=False)
        for router in routers(model):
            router.e_score_correction_bias[0] = 100
        reference = copy.deepcopy(model)
        model = layout.apply(model)
        self.assert_step(model, reference, batch())
        grad = t5.full_state_dict(model, grads=True)["model.layers.2.mlp.experts.down_proj"]
        self.assertEqual(grad.flatten(1).count_nonzero(1).bool().tolist(), [True] + [False] * 7)

    def test_memory_that_was_never_written_reaches_no_result(self):
        with unwritten_memory_is_nan():
            self.assert_matches_one_process(tiny("deepseek_v3"), Layout(tp=2, ep=4, ranks_per_node=2))

    @layouts(Layout(), Layout(ep=2), Layout(ep=4, ranks_per_node=2))
    def test_choices_that_the_models_own_router_drops(self, layout):
        """transformers' experts skip an index that is their number, whatever its weight."""
        model = tiny("mixtral", num_hidden_layers=1)
        routers(model)[0].__class__ = DroppingRouter
        with unwritten_memory_is_nan(), torch.autograd.set_detect_anomaly(True):
            model = self.assert_matches_one_process(model, layout, [batch()])
        self.assertLess(model.metrics["expert_load"].sum(), 8 * 11 * 2)

    def test_tied_scores_route_alike_when_recomputed(self):
        results = []
        for recompute in ("none", "selective", "full"):
            model = tiny("mixtral")
            for router in routers(model):
                router.weight.data.zero_()
            model = Layout(ep=2, recompute=recompute).apply(model)
            model.forward_backward(share(batch(), model))
            results.append((t5.full_state_dict(model, grads=True), model.metrics["expert_load"]))
        self.assertEqual(results[1:], results[:1] * 2, rtol=0, atol=0)
        self.assertEqual(results[0][1].sum(1).tolist(), [8 * 11 * 2] * 3)

    @layouts(Layout(ep=2, cp=2), Layout(pp=2, tp=2, recompute="full"), Layout(tp=2, sequence_parallel=False))
    def test_load_counts_each_real_token_once(self, layout):
        model, rows, chosen = tiny("deepseek_v3"), padded(), []
        reference = copy.deepcopy(model)
        for router in routers(reference):
            router.register_forward_hook(lambda module, inputs, output: chosen.append(output[2]))
        plain_logits(reference, rows)
        model = layout.apply(model)
        model.forward_backward(share(rows, model))
        real = rows["attention_mask"].flatten().bool()
        expected = torch.stack([index[real].flatten().bincount(minlength=8) for index in chosen])
        self.assertEqual(model.metrics["expert_load"], expected)

    def test_a_module_that_only_some_ranks_use(self):
        model = plain.net()
        model.blocks[1].mlp = Switch()
        self.assert_matches_one_process(
            model, Layout(), [batch(rows=4, length=2)], spec=plain.spec(tensor_plan={})
        )

    def test_no_shared_experts(self):
        self.assert_matches_one_process(
            tiny("deepseek_v3", n_shared_experts=0), Layout(tp=2, ep=2), [batch()]
        )

    def test_a_dense_model(self):
        with self.assertRaisesRegex(t5.PlanError, "the model has no experts"):
            Layout(ep=2).apply(tiny("llama"))
