"""The plain forms, the shortcuts that reach them, and what the meta device shows of the CUDA path."""

import copy
import functools
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.glm import modeling_glm
from transformers.models.llama import modeling_llama
from transformers.models.llama4.modeling_llama4 import Llama4TextRMSNorm

from benchmarks.gpu import kernels
from tests import tiny
from torch_5d.core.gradients import Accumulator
from torch_5d.core.patch import commit
from torch_5d.kernels import forms
from torch_5d.models.hf import families, fused_kernels
from torch_5d.models.parts import ModelParts

# A sum over this many tokens is far off if it is made in 16 bits.
CASES = kernels.cases(small=True) | {"long norm": (kernels.rms_norm, {"shape": (4, 8192, 16)})}


@pytest.mark.parametrize("dtype, allowed", [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_those_of_the_formula(name, dtype, allowed):
    function, options = CASES[name]
    assert function("cpu", dtype, **options) < allowed


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.addmm.dtype_out:
            self.calls.append((args[0] is kwargs["out"], args[3], kwargs.get("beta", 1)))
            return kwargs["out"]
        if not op.is_view:
            self.calls.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    "padded, first",
    [((6, 4), ["empty", (True, torch.float32, 0)]), ((8, 4), ["empty", "zero_", (True, torch.float32, 1)])],
)
def test_on_a_gpu_the_matmul_itself_sums_into_fp32(padded, first):
    total = Accumulator((6, 4), padded, torch.float32, torch.device("meta"))
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((6, 5), (5, 4)))
    with Calls() as seen:
        total.add_product(a, b)
        total.add_product(a, b)
    assert seen.calls == [*first, (True, torch.float32, 1)]


def test_a_weight_of_one_row_is_not_given_to_the_matmul_as_a_bias():
    total = Accumulator((1, 4), (1, 4), torch.float32, torch.device("meta"))
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((1, 5), (5, 4)))
    total.add_product(a, b)
    with Calls() as seen:
        total.add_product(a, b)
    assert seen.calls == ["empty", "mm", "add_"]


def test_a_triton_that_cannot_start_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_5d.kernels.cuda", None)
    with pytest.warns(UserWarning, match="Triton cannot start .* run unfused"):
        assert forms._cuda_forms.__wrapped__() is None


def shortened(model, compiled=False):
    commit(fused_kernels.changes(ModelParts(model), compiled))
    return {name.rpartition(".")[2] for name, module in model.named_modules() if "forward" in vars(module)}


def kept_bytes(model):
    kept = {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        logits = model(tiny.batch()["input_ids"], use_cache=False).logits
    return sum(kept.values()), logits.detach()


@pytest.mark.parametrize("family", families.FAMILIES)
def test_shortcuts_keep_less_and_compute_the_same(family):
    plain = tiny.tiny(family)
    model = copy.deepcopy(plain)
    assert shortened(model) >= ({"act"} if family == "gpt2" else {"input_layernorm", "self_attn", "norm"})
    (ours, logits), (theirs, expected) = kept_bytes(model), kept_bytes(plain)
    assert ours < theirs
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)


def test_what_a_user_has_replaced_stays_theirs(monkeypatch):
    assert "mlp" in shortened(tiny.tiny("llama"))
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: x * self.weight)
    assert shortened(tiny.tiny("llama", hidden_act="relu")) == set()


def doubled(function):
    """Wrapped as a decorator does it, so that it has the function's name and `__module__`."""

    @functools.wraps(function, updated=())
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return wrapper


@pytest.mark.parametrize(
    "owner, name, change",
    [
        (lambda block: type(block.mlp), "forward", doubled),
        (lambda block: type(block.self_attn), "forward", doubled),
        (lambda block: type(block.input_layernorm), "forward", doubled),
        (lambda block: type(block.mlp.act_fn), "forward", doubled),
        (lambda block: block.mlp.act_fn, "forward", doubled),
        (lambda _: modeling_llama, "apply_rotary_pos_emb", doubled),
        (lambda _: modeling_llama, "rotate_half", lambda _: modeling_glm.rotate_half),
        (lambda block: block, "input_layernorm", lambda _: Llama4TextRMSNorm(16)),  # Gemma's names, no offset
    ],
)
def test_a_changed_model_computes_what_it_did(monkeypatch, owner, name, change):
    model, ids = tiny.tiny("llama"), tiny.batch()["input_ids"]
    before, holder = model(ids).logits, owner(model.model.layers[0])
    monkeypatch.setattr(holder, name, change(getattr(holder, name)))
    expected = model(ids).logits
    assert not torch.allclose(expected, before, rtol=1e-3, atol=1e-4)
    shortened(model)
    torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "deepseek_v3"])
def test_a_wrapped_forward_is_not_taken_for_the_familys_own(monkeypatch, family):
    model = tiny.tiny(family)
    parts = ModelParts(model, None)
    assert parts.known and parts._has_stock_blocks()
    for module in (parts.container[0], model):
        monkeypatch.setattr(type(module), "forward", doubled(type(module).forward))
    assert not families.is_known(model)
    assert not parts._has_stock_blocks()


def test_a_hook_on_the_activation_still_runs():
    model = tiny.tiny("llama")
    shortened(model)
    mlp = model.model.layers[0].mlp
    mlp.act_fn.register_forward_hook(lambda module, args, y: y * 0)
    assert not mlp(torch.ones(1, 16)).any()


def test_beside_compiled_blocks_the_last_norm_is_fused():
    assert shortened(tiny.tiny("llama"), compiled=True) == {"norm"}
