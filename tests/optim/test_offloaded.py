from unittest import mock

import torch

import torch_5d as t5
from tests import tiny
from tests.invariant import InvariantTest, Layout, layouts, share
from torch_5d.optim import offloaded


def stock(weights):
    return torch.optim.AdamW(weights, lr=0.01, weight_decay=0.3, fused=True)


def ours(weights):
    return t5.OffloadedAdamW(weights, lr=0.01, weight_decay=0.3)


def narrow(weights):
    return t5.BF16AdamW(weights, lr=0.01, weight_decay=0.3)


def started(layout, make):
    model = layout.apply(tiny.tiny("qwen3"))
    return model, make(model.parameters())


def trained(model, optimizer, seeds):
    for seed in seeds:
        model.forward_backward(share(tiny.batch(seed), model))
        optimizer.step()
        optimizer.zero_grad()
    return t5.full_state_dict(model)


class TestOffloaded(InvariantTest):
    @layouts(Layout(), Layout(tp=2), Layout(pp=2))
    def test_it_is_adamw(self, layout):
        model, optimizer = started(layout, ours)
        with mock.patch.object(offloaded, "_PIECE", 64):
            found = trained(model, optimizer, range(3))
        self.assertEqual(found, trained(*started(layout, stock), range(3)), rtol=0, atol=0)
        moments = [state[name] for state in optimizer.state.values() for name in offloaded.MOMENTS]
        self.assertTrue(moments and all(type(x) is torch.Tensor and x.is_cpu for x in moments))

    def test_it_shares_checkpoints_with_adamw(self):
        for first, second in ((ours, stock), (stock, ours)):
            run, resumed = started(Layout(), first), started(Layout(), second)
            trained(*run, range(2))
            with self.folder() as folder:
                t5.save(folder / "step", *run)
                t5.load(folder / "step", *resumed)
            self.assertEqual(trained(*resumed, [2]), trained(*run, [2]), rtol=0, atol=0)

    def test_adamw_widens_moments_that_were_saved_in_bf16(self):
        run, resumed = started(Layout(), narrow), started(Layout(), stock)
        trained(*run, range(2))
        with self.folder() as folder:
            t5.save(folder / "step", *run)
            t5.load(folder / "step", *resumed)
        self.assertEqual(trained(*resumed, [2]), trained(*run, [2]), rtol=0, atol=0)

    def test_moments_in_bf16_follow_adamw_and_resume_exactly_with_weights_on_the_host(self):
        run, resumed = started(Layout(tp=2), narrow), started(Layout(tp=2, offload_weights=True), narrow)
        trained(*run, range(2))
        with self.folder() as folder:
            t5.save(folder / "step", *run)
            t5.load(folder / "step", *resumed)
        found = trained(*resumed, [2])
        self.assertEqual(found, trained(*run, [2]), rtol=0, atol=0)
        self.assertEqual(found, trained(*started(Layout(tp=2), stock), range(3)), rtol=0, atol=1e-3)
        moments = [state[name] for state in resumed[1].state.values() for name in offloaded.MOMENTS]
        self.assertEqual({x.dtype for x in moments}, {torch.bfloat16})


def test_a_weight_that_is_not_contiguous():
    weights = [torch.nn.Parameter(torch.ones(5, 7).T) for _ in range(2)]
    for weight, make in zip(weights, (ours, stock), strict=True):
        weight.grad = torch.linspace(-1, 2, 35).view(5, 7).T
        make([weight]).step()
    torch.testing.assert_close(*weights)


def test_a_second_moment_in_bf16_decays_by_less_than_its_last_place():
    weight = torch.nn.Parameter(torch.zeros(64))
    optimizer, first = t5.BF16AdamW([weight], betas=(0.9, 0.999)), torch.linspace(1, 2, 64)
    for step in range(301):
        weight.grad = first * (step == 0)
        optimizer.step()
    expected = 0.001 * first**2 * 0.999**300
    torch.testing.assert_close(optimizer.state[weight]["exp_avg_sq"].float(), expected, rtol=0.05, atol=0)
