"""Routing under `parallelize`, against the paper's formulas written out on the plain model."""

import copy
from collections import defaultdict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing._internal.common_utils import parametrize

import torch_5d as t5
from tests import plain
from tests.expert.test_model import routers
from tests.invariant import (
    InvariantTest,
    Layout,
    assert_same_gradients,
    default_labels,
    gradients,
    layouts,
    plain_loss,
    share,
)
from tests.models.test_adapters import adapted
from tests.tiny import batch, padded, tiny
from torch_5d.core.comm import collectives

DEEPSEEK = {"nodes": 4, "max_nodes": 2}


def real_tokens(rows):
    return rows.get("attention_mask", torch.ones_like(rows["input_ids"])).bool()


def balance_loss_of(router, logits, index, rows):
    """From what the router returned for the tokens of `rows`, without their padding."""
    counted = (rows.get("labels", default_labels(rows))[:, 1:] != -100).sum(1)
    scores = logits.sigmoid() if "Deepseek" in type(router).__name__ else logits.softmax(-1)
    lengths, experts, total = real_tokens(rows).sum(1).tolist(), scores.size(-1), 0
    for own, chosen, count in zip(scores.split(lengths), index.split(lengths), counted, strict=True):
        f = chosen.flatten().bincount(minlength=experts) * experts / chosen.numel()
        total = total + (f * F.normalize(own, p=1, dim=-1).mean(0)).sum() * count / counted.sum()
    return total


def with_balance_loss(model, rows, weight, pieces=None):
    """The plain loss, the balance loss, and each layer's load. `pieces` are the same tokens, in order."""
    results = defaultdict(list)
    hooks = [
        r.register_forward_hook(lambda module, inputs, output: results[module].append(output))
        for r in routers(model)
    ]
    loss, balance, loads = plain_loss(model, pieces or rows), 0, []
    for hook in hooks:
        hook.remove()
    unused = routers(model.mtp) if hasattr(model, "mtp") else []  # by the model's own forward
    assert [*results, *unused] == routers(model)
    real = real_tokens(rows)
    for router, outputs in results.items():
        logits, _, index = map(torch.cat, zip(*outputs, strict=True))
        logits, index = (x.view(*real.shape, -1)[real] for x in (logits, index))
        balance = balance + weight * balance_loss_of(router, logits, index, rows)
        loads.append(index.flatten().bincount(minlength=logits.size(-1)))
    return loss, balance, loads


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(4, 16, plain.WIDTH))
        self.down_proj = nn.Parameter(torch.empty(4, plain.WIDTH, 8))
        self.act_fn = nn.GELU()

    def forward(self, x, index, weights):
        gate, up = torch.einsum("nh,nkwh->nkw", x, self.gate_up_proj[index]).chunk(2, -1)
        return torch.einsum("nkw,nkhw,nk->nh", self.act_fn(gate) * up, self.down_proj[index], weights)


class Mixture(nn.Module):
    def __init__(self, routing):
        super().__init__()
        self.gate, self.experts = t5.Router(plain.WIDTH, 4, 2, routing), Experts()

    def forward(self, x):
        _, weights, index = self.gate(x.flatten(0, 1))
        y = self.experts(x.flatten(0, 1), index, weights)
        return y.mul_(0.5).view_as(x)


@pytest.mark.slow
class TestBalance(InvariantTest):
    world_size = 4

    def assert_balanced_step(self, model, reference, rows, weight):
        loss = model.forward_backward(share(rows, model))
        expected, balance, loads = with_balance_loss(reference, rows, weight)
        (expected + balance).backward()
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(reference))
        self.assertEqual([loss, model.metrics["balance_loss"]], [expected, balance])
        self.assertEqual(model.metrics["expert_load"], torch.stack(loads))
        return loads

    @parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3", "granitemoe"])
    @layouts(Layout(ep=4), Layout(cp=4, ep=4), Layout(tp=4, ep=4))
    def test_each_family_with_ep_folded_over_each_dimension(self, family, layout):
        self.assert_matches_one_process(tiny(family), layout, [batch()])
        model = tiny(family, **{"num_experts_per_tok": 4} if family == "deepseek_v3" else {})
        reference = copy.deepcopy(model)
        routing = t5.Routing(balance_loss=1.0, **DEEPSEEK if family == "deepseek_v3" else {})
        self.assert_balanced_step(
            Layout(routing=routing, **layout.settings).apply(model), reference, batch(), 1.0
        )

    @layouts(
        Layout(microbatches=2, zero=0),
        Layout(cp=2, tp=2, ep=2, recompute="selective"),
        Layout(cp=2, tp=2, sequence_parallel=False),
        Layout(pp=2, ep=2, recompute="full"),
        Layout(pp=2, ep=2, schedule="dualpipe", microbatches=4),
    )
    def test_loss_and_bias_over_steps(self, layout):
        model = tiny("deepseek_v3", num_experts_per_tok=4)
        reference = copy.deepcopy(model)
        routing = t5.Routing(balance_loss=0.5, bias_rate=0.05, **DEEPSEEK)
        model = Layout(routing=routing, **layout.settings).apply(model)
        for rows in (batch(0, rows=16), padded(), batch(1)):
            model.evaluate(share(rows, model))
            loads = self.assert_balanced_step(model, reference, rows, 0.5)
            for router, load in zip(routers(reference), loads, strict=True):
                router.e_score_correction_bias += 0.05 * (load.float().mean() - load).sign()
        self.assertEqual(t5.full_state_dict(model), dict(reference.state_dict()))

    def test_a_family_without_a_bias_gets_one_and_node_limits(self):
        states = []
        for layout in (Layout(zero=0), Layout(pp=2, tp=2, ep=2)):
            routing = t5.Routing(nodes=2, max_nodes=1, bias_rate=0.1)
            model = Layout(routing=routing, **layout.settings).apply(tiny("mixtral"))
            for seed in range(2):
                model.forward_backward(share(batch(seed), model))
            load = model.metrics["expert_load"]
            self.assertEqual(load[:, ::2], load[:, 1::2])  # A token takes both experts of one node.
            states.append([t5.full_state_dict(model), t5.full_state_dict(model, grads=True)])
        self.assertEqual(*states)
        self.assertTrue(any(x.any() for name, x in states[0][0].items() if name.endswith("correction_bias")))

    def test_the_bias_of_a_16_bit_model_takes_small_steps(self):
        model = tiny("deepseek_v3").bfloat16().requires_grad_(False)
        name, routing = (
            "model.layers.1.mlp.gate.e_score_correction_bias",
            t5.Routing(bias_rate=1e-5, **DEEPSEEK),
        )
        before = model.get_buffer(name).float()
        model = Layout(ep=2, routing=routing).apply(model)
        model.forward_backward(batch(rows=40))
        load = model.metrics["expert_load"][0]
        self.assertEqual(load.sum(), 4 * 40 * 11 * 3)
        expected = before + 1e-5 * (load.double().mean() - load).sign().float()
        self.assertEqual(t5.full_state_dict(model)[name], expected, rtol=0, atol=1e-7)

    def test_a_router_with_an_adapter(self):
        reference = adapted(tiny("mixtral"))
        self.assertTrue(routers(reference)[0].lora_A)
        layout = Layout(ep=2, tp=2, routing=t5.Routing(balance_loss=0.5), recompute="selective")
        self.assert_balanced_step(layout.apply(adapted(tiny("mixtral"))), reference, batch(), 0.5)

    def test_a_config_that_asks_for_its_own_loss(self):
        model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.3)
        with self.assertWarnsRegex(UserWarning, "per-sequence one at the same strength"):
            model = Layout(ep=2, pp=2).apply(model)
        self.assert_balanced_step(model, tiny("mixtral"), batch(), 0.3 * 2 / 3)

    def test_several_calls_and_the_models_own_call(self):
        reference, rows = tiny("mixtral"), batch()
        sum(with_balance_loss(reference, rows, 1.0)[:2]).backward()
        model = Layout(cp=2, routing=t5.Routing(balance_loss=1.0)).apply(tiny("mixtral"))
        for half in (slice(0, 3), slice(3, 8)):
            own = share({key: x[half] for key, x in rows.items()}, model)
            model.forward_backward(own, tokens=(rows["labels"][:, 1:] != -100).sum())
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(reference))
        (-0.5 * model(**share(rows, model)).loss).backward()
        halved = {name: x / 2 for name, x in gradients(reference).items()}
        assert_same_gradients(t5.full_state_dict(model, grads=True), halved)

    @layouts(Layout(tp=2, ep=4, recompute="selective"), Layout(pp=2, ep=2))
    def test_a_model_of_the_users_own_with_our_router(self, layout):
        model = plain.Net()
        for block in model.blocks:
            block.mlp = Mixture(t5.Routing(balance_loss=0.7))
        reference = copy.deepcopy(plain.randomise(model))
        attention = {key: style for key, style in plain.spec().tensor_plan.items() if "attention" in key}
        model = layout.apply(model, spec=plain.spec(tensor_plan=attention, experts="blocks.*.mlp.experts"))
        self.assert_balanced_step(model, reference, batch(), 0.7)

    @parametrize("ep", [1, 4])
    def test_a_capacity_factor_drops_late_tokens_and_counts_them(self, ep):
        reference, rows, dropped = tiny("mixtral"), batch(rows=4), []

        def drop(module, inputs, output):
            logits, weights, index = output
            order = F.one_hot(index, 4).sum(1).view(4, 11, 4).cumsum(1).view(44, 4).gather(1, index)
            dropped.append((order > 5).sum())  # Each rank has a row: ceil(0.8 x 11 x 2 / 4) = 5.
            return logits, weights * (order <= 5), index

        for router in routers(reference):
            router.register_forward_hook(drop)
        model = Layout(ep=ep, routing=t5.Routing(capacity_factor=0.8)).apply(tiny("mixtral"))
        self.assert_step(model, reference, rows)
        self.assertEqual(model.metrics["expert_drops"], sum(dropped))
        self.assertGreater(sum(dropped), 0)

    def test_shared_experts_compute_while_tokens_travel(self):
        model, events, right = tiny("deepseek_v3", num_hidden_layers=2), [], collectives.all_to_all
        shared = model.model.layers[1].mlp.shared_experts.up_proj
        shared.register_forward_hook(lambda *_: events.append("shared"))
        shared.register_full_backward_hook(lambda *_: events.append("shared"))

        def all_to_all(x, *args):
            out, pending = right(x, *args)
            if x.size(1) == 16:
                events.append("start")
                pending.wait = lambda wait=pending.wait: (events.append("wait"), wait())
            return out, pending

        model = Layout(ep=4).apply(model)
        with mock.patch.object(collectives, "all_to_all", all_to_all):
            model.forward_backward(batch())
        self.assertEqual(" ".join(events), "start shared wait start wait start wait start shared wait")

    def test_the_style_alone(self):
        model = tiny("deepseek_v3", first_k_dense_replace=0)
        reference, mesh = copy.deepcopy(model), t5.init_mesh()["dp"]
        parallelize_module(model, mesh, {"model.layers.*.mlp.experts": t5.ExpertParallel()})
        plain_loss(model, batch(self.rank)).backward()
        sum(plain_loss(reference, batch(rank)) for rank in range(4)).backward()
        grads = gradients(model)
        for name, grad in grads.items():
            if ".experts." in name:
                grads[name] = grad.full_tensor()
            else:
                dist.all_reduce(grad)
        assert_same_gradients(grads, gradients(reference))

    def test_routing_for_a_dense_model(self):
        with self.assertRaisesRegex(t5.PlanError, "the model has no experts"):
            Layout(routing=t5.Routing()).apply(tiny("llama"))


@pytest.mark.slow
class TestTraffic(InvariantTest):
    world_size = 16

    def test_a_token_crosses_to_at_most_four_of_eight_nodes(self):
        sizes = {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
        model = tiny("deepseek_v3", hidden_size=512, num_hidden_layers=1, first_k_dense_replace=0, **sizes)
        routers(model)[0].e_score_correction_bias.zero_()
        routers(model)[0].weight.data /= 8
        reference, rows, chosen, far, right = (
            copy.deepcopy(model),
            batch(rows=16),
            [],
            [0],
            collectives.all_to_all,
        )
        routers(reference)[0].register_forward_hook(lambda module, inputs, output: chosen.append(output[2]))

        def all_to_all(x, sends, receives, group):
            crossing = sum(n for peer, n in enumerate(sends) if peer // 2 != self.rank // 2)
            far[0] += crossing * x.size(1) * x.itemsize * x.is_floating_point()
            return right(x, sends, receives, group)

        model = Layout(ep=16, ranks_per_node=2).apply(model)
        with mock.patch.object(collectives, "all_to_all", all_to_all):
            self.assert_step(model, reference, rows)
        dist.all_reduce(counted := torch.tensor(far[0]))
        self.assertEqual(model.metrics["expert_bytes_between_nodes"], counted)
        home, nodes = torch.arange(16).repeat_interleave(11)[:, None] // 2, chosen[0] // 32
        crossings = (F.one_hot(nodes, 8).any(1) & (torch.arange(8) != home)).sum(1)
        self.assertLessEqual(crossings.max(), 4)
        # Out and back, forward and backward. A token's 8 weights and 8 experts ride with it.
        self.assertEqual(counted, crossings.sum() * 4 * (4 * 512 + 2 * 16))
        self.assertLess(counted, 0.55 * (nodes != home).sum() * 4 * 4 * 512)
