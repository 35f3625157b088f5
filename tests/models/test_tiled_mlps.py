"""Only a module that treats each token alone, and returns a tensor like its input, runs in tiles."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_5d.models.tiled_mlps import _width

BY_TOKEN = {
    "plain": lambda self, x: self.down(self.act(self.up(x))),
    "functional": lambda self, x: self.down(F.gelu(self.up(x)) * 2),
}
OTHERS = {
    "sums over tokens": lambda self, x: self.down(self.up(x).cumsum(1)),
    "shifts tokens": lambda self, x: self.down(self.up(x[:, 1:])),
    "multiplies tokens": lambda self, x: self.down(self.up(x @ x)),
    "takes a mask": lambda self, x, mask: self.down(self.up(x)) * mask,
    "returns a pair": lambda self, x: (self.down(self.up(x)), None),
    "cuts tokens": lambda self, x: self.down(self.up(*torch.chunk(x, 1, 1))),
}


def mlp(forward, act=nn.ReLU, outputs=8):
    module = type("MLP", (nn.Module,), {"forward": forward})()
    module.up, module.act, module.down = nn.Linear(8, 24), act(), nn.Linear(24, outputs)
    return module


@pytest.mark.parametrize("name", BY_TOKEN | OTHERS)
def test_by_its_forward(name):
    assert _width(mlp((BY_TOKEN | OTHERS)[name])) == (24 if name in BY_TOKEN else None)


def test_by_its_layers():
    assert _width(mlp(BY_TOKEN["plain"], act=lambda: nn.Softmax(1))) is None
    assert _width(mlp(BY_TOKEN["plain"], act=lambda: nn.InstanceNorm1d(24))) is None
    assert _width(mlp(BY_TOKEN["plain"], act=nn.Softmax2d)) is None
    assert _width(mlp(BY_TOKEN["plain"], outputs=4)) is None
    nn.utils.spectral_norm((normed := mlp(BY_TOKEN["plain"])).up)
    assert _width(normed) is None
