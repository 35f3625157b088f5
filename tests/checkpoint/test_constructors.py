"""What only a constructor initialises is lost on the meta device, and so refused."""

import pytest
import torch
from torch import nn

from torch_5d.checkpoint import initialiser
from torch_5d.core.errors import PlanError


class Usual(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(8, 8), nn.Linear(8, 8)
        self.c_fc.requires_grad_(False)
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.ones_(module.weight)


class ScaledAfterwards(Usual):
    def __init__(self):
        super().__init__()
        for name, weight in self.named_parameters():
            if name.endswith("c_proj.weight"):
                nn.init.normal_(weight, std=0.001)


def halve(layer):
    layer.weight.data /= 2


class ByAHelper(Usual):
    def __init__(self):
        super().__init__()
        halve(self.c_proj)


class Repeatable(Usual):
    def __init__(self):
        super().__init__()
        self.init_weights()

    def init_weights(self):
        self.apply(self._init_weights)
        halve(self.c_proj)


def recorded(build, name):
    with torch.device("meta"):
        model = build()
    return initialiser.record(model, [name], 0)[name].compute((slice(0, 8), slice(0, 8)))


@pytest.mark.parametrize(
    ("build", "name", "message"),
    [
        (ScaledAfterwards, "c_proj.weight", "ScaledAfterwards.__init__ uses normal_"),
        (ByAHelper, "c_proj.weight", "halve uses data"),
        (lambda: nn.Sequential(Usual()), "0.c_proj.weight", "Usual._init_weights uses ones_"),
    ],
)
def test_what_would_be_lost_is_refused(build, name, message):
    with pytest.raises(PlanError, match=message):
        recorded(build, name)


@pytest.mark.parametrize("build", [Usual, Repeatable])
def test_what_the_initialiser_repeats_is_kept(build):
    assert torch.equal(recorded(build, "c_proj.weight"), build().c_proj.weight)
