"""The head's ways to a gradient, with everything that a model may do to its logits."""

from types import SimpleNamespace

import pytest
import torch

from torch_5d.core.gradients import Accumulator, accumulator_of, attach
from torch_5d.kernels import loss as kernels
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


@pytest.mark.parametrize("scale, cap, banned", [(1.0, None, 0), (2.0, 3.0, 0), (0.5, None, 4)])
def test_statistics_and_the_entropy_s_gradient(scale, cap, banned, monkeypatch):
    """In slabs of three entries, of which the first may be all -inf."""
    monkeypatch.setattr(kernels, "_SLAB", 15)
    generator, ids = torch.Generator().manual_seed(0), torch.arange(5) + 4
    *leaves, weights = (torch.randn(x, generator=generator).double() for x in ((5, 4), (9, 4), (9,), (2, 5)))
    leaves[2][:banned] = -torch.inf
    hidden, weight, bias = (x.requires_grad_() for x in leaves)
    final = scale * (hidden @ weight.T + bias)
    final = cap * torch.tanh(final / cap) if cap else final
    every = final[:, banned:].log_softmax(1)
    log_probs, entropy = every[range(5), ids - banned], -(every.exp() * every).sum(1)
    expected = torch.autograd.grad([-log_probs, entropy], leaves, list(weights))

    for x in (weight, bias):
        attach(x, Accumulator(x.shape, x.shape, x.dtype, x.device))
    head = Head(weight, bias, SimpleNamespace(group=None, size=1, rank=0), [9], scale, cap)
    targets = Targets(ids, statistics=weights.new_empty(5, 5), entropy_weights=weights[1])
    _, dhidden = head.losses(hidden, targets, weights[0])
    statistics = log_probs, entropy, final.argmax(1) == ids, final.mean(1), (2 * every).logsumexp(1)
    torch.testing.assert_close(targets.statistics, torch.stack(statistics, 1))
    torch.testing.assert_close([dhidden, *(accumulator_of(x).take() for x in (weight, bias))], expected)
