"""A compiled block with experts is one graph, whatever their loads, and computes what the plain one does."""

import copy
from unittest import mock

import pytest
from torch.testing._internal.common_utils import parametrize

import torch_5d as t5
from tests.expert import test_balance
from tests.expert.test_model import routers
from tests.invariant import InvariantTest, Layout, layouts, share
from tests.models import zoo
from tests.models.test_adapters import adapted
from tests.step.test_compiled import traced
from tests.tiny import batch, tiny
from torch_5d.core import collectives


def compiled(layout, **settings):
    return Layout(**layout.settings, **settings, compile=True)


def sparse(family, **overrides):
    """Two blocks, both with experts."""
    dense = {"first_k_dense_replace": 0} if family == "deepseek_v3" else {}
    return tiny(family, num_hidden_layers=2, **dense, **overrides)


class CompiledTest(InvariantTest):
    assert_balanced_step = test_balance.TestBalance.assert_balanced_step

    def assert_compiles(self, model, layout, graphs=1, backend="aot_eager"):
        with traced(backend) as made:
            self.assert_matches_one_process(model, compiled(layout), [batch(0), batch(1)])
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

    @parametrize(
        "family,kinds",
        [
            ("gpt_oss", 2),  # biases and a gate of its own. Every other block has a window
            ("llama4_text", 2),  # weighted inputs. Some blocks have no positions
        ],
    )
    def test_family(self, family, kinds):
        self.assert_compiles(zoo.build(family), Layout(ep=2), kinds)

    @layouts(
        Layout(), Layout(tp=2, ep=2, sequence_parallel=False), Layout(cp=2, expert_tp=2, recompute="full")
    )
    def test_layouts(self, layout):
        self.assert_compiles(sparse("mixtral"), layout)

    def test_low_rank_adapters(self):
        stacked = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        model = adapted(sparse("mixtral"), ["q_proj"], target_parameters=stacked)
        self.assert_compiles(model, Layout(ep=2), graphs=2)  # The first block's input needs no gradient.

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
        """One microbatch's transfer is under way while the other's starts, which only a pair can bring."""
        flying, most, right = set(), [0], collectives.all_to_all

        def all_to_all(x, *args):
            out, pending = right(x, *args)
            if x.size(1) == 16:
                flying.add(pending)
                most[0] = max(most[0], len(flying))
                pending.wait = lambda wait=pending.wait: (flying.remove(pending), wait())
            return out, pending

        model = sparse("deepseek_v3", n_group=1, topk_group=1)
        routers(model)[0].e_score_correction_bias[:4] = 100  # The second rank gets no token in that layer.
        layout = Layout(ep=2, schedule="dualpipe-v", microbatches=4, stage_layers=[1, 1])
        with mock.patch.object(collectives, "all_to_all", all_to_all):
            self.assert_compiles(model, layout, backend="inductor")
        self.assertEqual(most[0], 2)


@pytest.mark.slow
class TestCompiledOnFourRanks(CompiledTest):
    world_size = 4

    @layouts(
        Layout(ep=4, ranks_per_node=2, zero=3),
        Layout(pp=2, ep=2, schedule="dualpipe", microbatches=4, stage_layers=[1, 1]),
    )
    def test_layouts(self, layout):
        self.assert_compiles(sparse("mixtral"), layout)
