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
