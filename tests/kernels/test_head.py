"""The head's ways to a gradient, with everything that a model may do to its logits."""

from types import SimpleNamespace

import pytest
import torch

from torch_5d.core.gradients import Accumulator, accumulator_of, attach
from torch_5d.tensor.loss import Head, Targets, ZLoss


@pytest.mark.parametrize("scale, cap", [(1.0, None), (0.5, None), (2.0, 3.0), (1.0, 100.0)])
@pytest.mark.parametrize("way", ["fused", "loss_fn", "logits"])
def test_gradients_are_autograd_s(way, scale, cap):
    generator, ids, loss = torch.Generator().manual_seed(0), torch.arange(5) * 2, ZLoss(0.1)
    *leaves, weights = (torch.randn(x, generator=generator).double() for x in ((5, 4), (9, 4), (9,), (5,)))
    hidden, weight, bias = (x.requires_grad_() for x in leaves)
    final = scale * (hidden @ weight.T + bias)
    final = cap * torch.tanh(final / cap) if cap else final
    dfinal, *expected = torch.autograd.grad(losses := loss(final, ids), [final, *leaves], weights)

    for x in (weight, bias):
        attach(x, Accumulator(x.shape, x.shape, x.dtype, x.device))
    head = Head(weight, bias, SimpleNamespace(group=None, size=1, rank=0), [9], scale, cap)
    if way == "logits":
        torch.testing.assert_close(head.logits(hidden), final)
        dhidden = head.logits_backward(hidden, dfinal)
    else:
        found, dhidden = head.losses(hidden, Targets(ids, loss if way == "fused" else loss.__call__), weights)
        torch.testing.assert_close(found, losses)
    torch.testing.assert_close([dhidden, *(accumulator_of(x).take() for x in (weight, bias))], expected)
