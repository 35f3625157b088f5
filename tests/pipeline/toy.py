"""A chain of small stages for the executor, and the same chain in one process."""

import random
import time

import torch

from torch_5d.core import overlap

WIDTH = 4


def weight(stage):
    return torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(stage)).requires_grad_()


def rows(microbatch):
    return (2, 3, 1)[microbatch % 3]


def data(microbatch):
    x = torch.randn(rows(microbatch), WIDTH, generator=torch.Generator().manual_seed(100 + microbatch))
    return [x, torch.arange(rows(microbatch))]


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        overlap.yield_to_peer()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        overlap.yield_to_peer()
        return grad


def layer(x, positions, w):
    return (x @ w + positions[:, None] / 10).tanh(), positions + 1


@torch.enable_grad()
def reference(stages, microbatches):
    """Each microbatch's loss, and each stage's gradient."""
    weights, losses = [weight(stage) for stage in range(stages)], []
    for microbatch in range(microbatches):
        tensors = data(microbatch)
        for w in weights:
            tensors = layer(*tensors, w)
        losses.append(tensors[0].square().sum())
    return [loss.item() for loss in losses], torch.autograd.grad(sum(losses), weights)


class ToyStage:
    """Hands on two tensors, whose length varies by microbatch. `held` is shared by a rank's stages."""

    def __init__(self, index, stages, held, hands_over=False, jitter=None):
        self.index, self.last, self.held = index, index == stages - 1, held
        self.hands_over, self.jitter = hands_over, jitter
        self.weight, self.grad = weight(index), torch.zeros(WIDTH, WIDTH)
        self.saved, self.deferred, self.losses = {}, {}, {}

    def input_buffers(self, microbatch):
        return [torch.empty_like(x) for x in data(microbatch)]

    def gradient_buffers(self, microbatch):
        return self.input_buffers(microbatch)[:1]

    def forward(self, microbatch, inputs):
        self._dawdle()
        x, positions = inputs or data(microbatch)
        y, positions = layer(x.requires_grad_(), positions, self.weight)
        y = _HandOver.apply(y) if self.hands_over else y
        if self.last:
            y = y.square().sum()
            self.losses[microbatch] = y.item()
        if torch.is_grad_enabled():
            self.saved[microbatch] = (x, y)
            self.held.append(self.held[-1] + 1)
        return [] if self.last else [y, positions]

    def backward(self, microbatch, grads, split):
        self._dawdle()
        x, y = self.saved.pop(microbatch)
        dx, self.deferred[microbatch] = torch.autograd.grad(y, (x, self.weight), grads or None)
        if not split:
            self.weights(microbatch)
        return [dx] if self.index else []

    def weights(self, microbatch):
        self.grad += self.deferred.pop(microbatch)
        self.held.append(self.held[-1] - 1)

    def _dawdle(self):
        if self.jitter and self.jitter.random() < 0.2:
            time.sleep(0.002)


def stages_of(table, rank, hands_over=False, jitter=False):
    held, dice = [0], random.Random(rank) if jitter else None
    return {
        stage: ToyStage(stage, table.stages, held, hands_over, dice)
        for stage, ranks in enumerate(table.placement)
        if rank in ranks
    }
