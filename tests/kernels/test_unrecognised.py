"""A stock module whose code has changed is reported. One that the user changed is not."""

import sys
import types
import warnings

import pytest
from transformers.models.glm import modeling_glm

from tests import tiny
from torch_5d import Plan
from torch_5d.models.hf import families, fused_kernels, latents
from torch_5d.models.parts import ModelParts


def warned(model):
    parts = ModelParts(model)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        fused_kernels.changes(parts)
        latents.changes(parts, Plan(context="ring"), {"cp": 2, "tp": 1}, ())
    return [str(warning.message) for warning in seen]


def rewritten(self, x):
    return self.something_new(x)


def as_released(kind):
    """`rewritten`, as if it stood in the file of `kind`."""
    return types.FunctionType(rewritten.__code__, vars(sys.modules[kind.__module__]))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_known_family_is_recognised(family):
    assert warned(tiny.tiny(family)) == []


@pytest.mark.parametrize(
    "family, name",
    [("llama", "input_layernorm"), ("gemma2", "input_layernorm"), ("phi3", "mlp"), ("qwen3", "self_attn")],
)
def test_a_new_release_is_warned_of_once_and_a_user_s_change_never(family, name, monkeypatch):
    model = tiny.tiny(family, num_hidden_layers=2)
    kind = type(model.model.layers[0].get_submodule(name))
    monkeypatch.setattr(kind, "forward", rewritten)
    assert warned(model) == []

    monkeypatch.setattr(kind, "forward", as_released(kind))
    (message,) = warned(model)
    assert kind.__name__ in message and "without fused kernels" in message

    for module in model.modules():
        if type(module) is kind:
            module.forward = types.MethodType(rewritten, module)
    assert warned(model) == []


@pytest.mark.parametrize("own", [rewritten, modeling_glm.apply_rotary_pos_emb])
def test_a_user_s_rotary_embedding_and_an_activation_without_a_kernel_need_no_warning(own, monkeypatch):
    model = tiny.tiny("llama", hidden_act="relu")
    monkeypatch.setattr(sys.modules[type(model).__module__], "apply_rotary_pos_emb", own)
    assert warned(model) == []


def test_latent_attention_that_expands_in_another_way_is_warned_of(monkeypatch):
    model = tiny.tiny("deepseek_v3")
    kind = type(model.model.layers[0].self_attn)
    monkeypatch.setattr(kind, "expand_kv", rewritten)
    assert warned(model) == []

    monkeypatch.delattr(kind, "expand_kv")
    (message,) = warned(model)
    assert "DeepseekV3Attention" in message and "latents" in message
