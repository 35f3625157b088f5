"""What only a constructor or a script initialises is lost on the meta device, and so refused."""

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.models import zoo
from torch_5d.core.errors import PlanError
from torch_5d.weights.deferred_init import record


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
    return record.record(model, [name], 0)[name].compute((slice(0, 8), slice(0, 8)))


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


def on_meta(family):
    with torch.device("meta"):
        return Usual() if family == "plain" else AutoModelForCausalLM.from_config(tiny.config(family))


def record_all(model):
    return record.record(model, [name for name, _ in model.named_parameters()], 0)


def small_matrices(module):
    for weight in module.parameters(recurse=False):
        if weight.ndim > 1:
            nn.init.normal_(weight, std=1e-3)


@torch.no_grad()
def last_weight_halved(model):
    [*model.parameters()][-1][:1] /= 2


@pytest.mark.parametrize("family", ["plain", "llama", "gpt2"])
@pytest.mark.parametrize("script", [lambda model: model.apply(small_matrices), last_weight_halved])
def test_what_a_script_writes_afterwards_is_refused(family, script):
    record_all(model := on_meta(family))
    script(model)
    with pytest.raises(PlanError, match="was written to after the model was built"):
        record_all(model)


def test_a_buffer_that_its_constructor_builds_in_place():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(zoo.config("xglm"))
    assert record.record(model, [name for name, _ in model.named_buffers()], 0)


def test_a_tied_embedding_that_a_script_initialises():
    nn.init.normal_((model := on_meta("qwen3")).lm_head.weight)
    with pytest.raises(PlanError, match=r"embed_tokens\.weight was written to"):
        record_all(model)


@pytest.mark.parametrize("family", ["qwen3", "llama", "gpt2"])
def test_what_transformers_writes_afterwards_is_kept(family):
    model = on_meta(family).bfloat16()
    model.resize_token_embeddings(40, mean_resizing=False)
    record_all(model)
    (model := on_meta(family)).init_weights()
    record_all(model)
