import copy

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama import modeling_llama

from tests import tiny
from torch_5d.core import fusions
from torch_5d.core.patch import commit
from torch_5d.models import hf, shortcuts
from torch_5d.models.parts import Parts


def plain_norm(x, weight):
    return weight * x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt()


def tables(x):
    angles = torch.arange(x[0].numel(), dtype=torch.float64).view_as(x[0])
    return angles.cos().bfloat16().to(x.dtype), angles.sin().bfloat16().to(x.dtype)


def plain_rotary(x):
    cos, sin = tables(x)
    return x * cos + modeling_llama.rotate_half(x) * sin


CASES = {
    # Sums over this many tokens, or features, are far off if they are made in 16 bits.
    "long norm": (lambda x, w: fusions.rms_norm(x, w, 1e-3), plain_norm, [(4, 8192, 16), (16,)]),
    "wide norm": (lambda x, w: fusions.rms_norm(x, w, 1e-3), plain_norm, [(3, 16384), (16384,)]),
    "swiglu": (fusions.swiglu, lambda gate, up: F.silu(gate) * up, [(5, 7), (5, 7)]),
    "rotary": (lambda x: fusions.rotary(x, *tables(x)), plain_rotary, [(2, 5, 6)]),
}


@pytest.mark.parametrize("dtype, allowed", [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_those_of_the_formula(name, dtype, allowed):
    fused, plain, shapes = CASES[name]
    generator = torch.Generator().manual_seed(0)
    grad, *inputs = ((torch.randn(x, generator=generator) + 0.5).to(dtype) for x in (shapes[0], *shapes))

    def results(function, kind):
        leaves = [x.detach().to(kind).requires_grad_() for x in inputs]
        y = function(*leaves)
        return [y.detach(), *torch.autograd.grad(y, leaves, grad.to(kind))]

    for ours, exact in zip(results(fused, dtype), results(plain, torch.float64), strict=True):
        assert ours.dtype == dtype and (ours - exact).norm() < allowed * exact.norm()


def shortened(model):
    commit(shortcuts.changes(Parts(model)))
    return {name.rpartition(".")[2] for name, module in model.named_modules() if "forward" in vars(module)}


def kept_bytes(model):
    kept = {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        logits = model(tiny.batch()["input_ids"], use_cache=False).logits
    return sum(kept.values()), logits.detach()


@pytest.mark.parametrize("family", [name for name in hf.FAMILIES if name not in ("gpt2", "gemma2")])
def test_shortcuts_keep_less_and_compute_the_same(family):
    plain = tiny.tiny(family)
    model = copy.deepcopy(plain)
    assert shortened(model) >= {"input_layernorm", "self_attn", "norm"}
    (ours, logits), (theirs, expected) = kept_bytes(model), kept_bytes(plain)
    assert ours < theirs
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)


def test_what_a_user_has_replaced_stays_theirs(monkeypatch):
    assert "mlp" in shortened(tiny.tiny("llama"))
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: x * self.weight)
    assert shortened(tiny.tiny("llama", hidden_act="gelu")) == set()


def test_a_hook_on_the_activation_still_runs():
    model = tiny.tiny("llama")
    shortened(model)
    mlp = model.model.layers[0].mlp
    mlp.act_fn.register_forward_hook(lambda module, args, y: y * 0)
    assert not mlp(torch.ones(1, 16)).any()
