"""A compiled block with experts is one graph, whatever their loads, and computes what the plain one does."""

import copy
from unittest import mock

import pytest
import torch._inductor.config
from torch.testing._internal.common_utils import parametrize

import torch_5d as t5
from tests import plain
from tests.expert import test_balance
from tests.expert.test_model import routers
from tests.invariant import InvariantTest, Layout, layouts, share
from tests.models import zoo
from tests.models.test_adapters import adapted
from tests.runtime.test_compiled import traced
from tests.tiny import batch, tiny
from torch_5d.core.comm import collectives
from torch_5d.expert import permute


def compiled(layout, **settings):
    return Layout(**layout.settings, **settings, compile=True)


def sparse(family, **overrides):
    """Two blocks, both with experts."""
    dense = {"first_k_dense_replace": 0} if family == "deepseek_v3" else {}
    return tiny(family, num_hidden_layers=2, **dense, **overrides)


class OnlyExperts(torch.nn.Module):
    """A block of few kernels, since Inductor takes about a second to build each."""

    def __init__(self, *sizes):
        super().__init__()
        self.mlp = test_balance.Mixture(t5.Routing())

    def forward(self, x, turn):
        return x + self.mlp(x)


class CompiledTest(InvariantTest):
    assert_balanced_step = test_balance.TestBalance.assert_balanced_step

    def assert_compiles(self, model, layout, graphs=1, backend="aot_eager", **options):
        """With the rows of weight 0 that a GPU's experts get."""
        with traced(backend) as made, mock.patch.object(permute, "_fills_groups", lambda _: True):
            self.assert_matches_one_process(model, compiled(layout), [batch(0), batch(1)], **options)
        self.assertEqual(len(made), graphs)


class TestCompiledExperts(CompiledTest):
    world_size = 2

    def test_shared_experts_group_limits_and_a_balance_loss(self):
        model = sparse("deepseek_v3", num_experts_per_tok=4)
        reference = copy.deepcopy(model)
        routing = t5.Routing(balance_loss=0.5, bias_rate=0.05, nodes=4, max_nodes=2)
        with traced() as made:
            model = compiled(Layout(tp=2, ep=2, recompute="selective", routing=routing)).apply(model)
            for rows in (batch(0), batch(1)):
                loads = self.assert_balanced_step(model, reference, rows, 0.5)
                for router, load in zip(routers(reference), loads, strict=True):
                    router.e_score_correction_bias += 0.05 * (load.float().mean() - load).sign()
        self.assertEqual(len(made), 1)

    def test_a_rank_that_gets_no_token_in_one_layer_and_all_in_the_next(self):
        model = sparse("deepseek_v3", n_group=1, topk_group=1, num_experts_per_tok=1, norm_topk_prob=False)
        for router, expert in zip(routers(model), (0, 7), strict=True):
            router.e_score_correction_bias[expert] = 100
        self.assert_compiles(model, Layout(ep=2))


@pytest.mark.slow
class TestCompiledFamilies(CompiledTest):
    world_size = 2

    def test_transposed_weights_with_biases_and_a_gate_of_their_own(self):
        model = zoo.build("gpt_oss", num_hidden_layers=3, layer_types=["full_attention"] * 3)
        self.assert_compiles(model, Layout(ep=2))

    @pytest.mark.long
    def test_weighted_inputs(self):
        """Some blocks have no positions, which makes them another kind."""
        self.assert_compiles(zoo.build("llama4_text"), Layout(ep=2), graphs=2)

    @layouts(
        Layout(zero=3),
        Layout(cp=2, expert_tp=2, recompute="full"),
        Layout(pp=2, schedule="zb-h1", microbatches=2, stage_layers=[1, 1]),
    )
    def test_layouts(self, layout):
        self.assert_compiles(sparse("mixtral"), layout)

    def test_low_rank_adapters_where_tensor_ranks_repeat_the_tokens(self):
        stacked = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        model = adapted(tiny("mixtral", num_hidden_layers=1), ["q_proj"], target_parameters=stacked)
        self.assert_compiles(model, Layout(tp=2, ep=2, sequence_parallel=False))

    @pytest.mark.long
    @parametrize("ep", [1, 2])
    def test_a_capacity_factor(self, ep):
        results = []
        for layout in (Layout(), compiled(Layout())):
            routing = t5.Routing(capacity_factor=0.8)
            with traced():
                model = Layout(ep=ep, routing=routing, **layout.settings).apply(sparse("mixtral"))
                model.forward_backward(share(batch(), model))
            results.append((t5.full_state_dict(model, grads=True), model.metrics["expert_drops"]))
        self.assertEqual(*results)
        self.assertGreater(results[0][1], 0)

    def test_inductor_with_overlap_and_deferred_weight_gradients(self):
        model = plain.net(block=OnlyExperts)
        self.assert_overlaps(model, [2, 1], spec=plain.spec(tensor_plan={}, experts="blocks.*.mlp.experts"))

    @pytest.mark.long
    def test_inductor_with_attention_and_shared_experts_too(self):
        self.assert_overlaps(sparse("deepseek_v3", n_group=1, topk_group=1), [1, 1])

    def assert_overlaps(self, model, stage_layers, **options):
        """One microbatch's transfer is under way while the other's starts, which only a pair can bring."""
        flying, most, right = set(), [0], collectives.all_to_all

        def all_to_all(x, *args):
            out, pending = right(x, *args)
            if x.size(1) == 16:
                flying.add(pending)
                most[0] = max(most[0], len(flying))
                pending.wait = lambda wait=pending.wait: (flying.remove(pending), wait())
            return out, pending

        # The second rank gets no token in the first layer.
        routers(model)[0].e_score_correction_bias.chunk(2)[0].fill_(100)
        layout = Layout(ep=2, schedule="dualpipe-v", microbatches=4, stage_layers=stage_layers)
        scalar = torch._inductor.config.patch({"cpp.vec_isa_ok": False})  # Such kernels are quicker to build.
        with mock.patch.object(collectives, "all_to_all", all_to_all), scalar:
            self.assert_compiles(model, layout, backend="inductor", **options)
        self.assertEqual(most[0], 2)


@pytest.mark.long
class TestCompiledOnFourRanks(CompiledTest):
    world_size = 4

    @layouts(
        Layout(ep=4, ranks_per_node=2, zero=3),
        Layout(pp=2, ep=2, schedule="dualpipe", microbatches=4, stage_layers=[1, 1]),
    )
    def test_layouts(self, layout):
        self.assert_compiles(sparse("mixtral"), layout)
