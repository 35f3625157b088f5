"""Tests of the CUDA forms on CPU tensors. `test_triton.py` runs them in Triton's interpreter."""

import copy
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpreterBuilder

from benchmarks.gpu import kernels
from tests import tiny
from tests.invariant import assert_same_gradients, gradients, plain_loss
from torch_5d.core.comm import collectives
from torch_5d.core.gradients import Accumulator, attach
from torch_5d.core.patch import commit
from torch_5d.kernels import activation, cuda, forms, norm, rotary
from torch_5d.models.hf import fused_kernels
from torch_5d.models.parts import ModelParts
from torch_5d.tensor.loss import Head, Targets, ZLoss

CASES = {name: case for name, case in kernels.cases(small=True).items() if "weight" not in name}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(forms, "is_fused", lambda x: True)
    monkeypatch.setattr(forms, "_cuda_forms", lambda: cuda)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_kernel_computes_its_formula_and_agrees_with_its_meta_kernel(dtype):
    with kernels.MetaCheck() as meta:
        for function, options in CASES.values():
            function("cpu", dtype, **options)
    assert meta.seen == set(forms.KERNELS)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi3", "deepseek_v3"])
def test_a_model_on_the_kernels_has_the_plain_model_s_gradients(family):
    plain, batch = tiny.tiny(family, num_hidden_layers=1), tiny.packed(rows=2, length=4)
    model = copy.deepcopy(plain)
    commit(fused_kernels.changes(ModelParts(model)))
    with kernels.MetaCheck() as meta:
        plain_loss(model, batch).backward()
    plain_loss(plain, batch).backward()
    assert meta.seen >= {"rms_norm_backward", "gated_activation_backward", "rotary"}
    assert_same_gradients(gradients(model), gradients(plain))


class Traffic(TorchDispatchMode):
    """The numbers read and written outside matmuls, in tensors of at least `size` numbers.

    A kernel's are counted at the interpreter's loads and stores, and torch's operators take whole tensors.
    """

    def __init__(self, monkeypatch, size):
        super().__init__()
        self.size, self.numbers, self.spans = size, Counter(), []
        for kind, name, place in (("read", "create_masked_load", 0), ("written", "create_masked_store", 1)):
            monkeypatch.setattr(InterpreterBuilder, name, self._counting(kind, name, place))

    def _counting(self, kind, name, place):
        inner = getattr(InterpreterBuilder, name)

        def counting(builder, pointers, *args):
            self.spans.append((kind, pointers.data[args[place].data.astype(bool)]))
            return inner(builder, pointers, *args)

        return counting

    def _large(self, tree):
        return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.numel() >= self.size]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if op in forms.KERNELS.values():
            for x in self._large([args, result]):
                for kind, addresses in self.spans:
                    offsets = addresses.astype("int64") - x.data_ptr()
                    self.numbers[kind] += int(((offsets >= 0) & (offsets < x.nbytes)).sum())
            self.spans.clear()
        elif not (op.is_view or "empty" in name or name in ("mm", "addmm_")):
            self.numbers["read"] += sum(x.numel() for x in self._large(args))
            self.numbers["written"] += sum(x.numel() for x in self._large(result))
        return result

    def passes(self):
        return self.numbers["read"] / self.size, self.numbers["written"] / self.size


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("backward, passes", [(True, (2, 1)), (False, (1, 0))])
def test_reads_and_writes_of_a_logit(monkeypatch, everything, backward, passes):
    """`everything` is two tensor ranks, a bias, a scale, a cap and a z-loss. `log_probs` has no backward."""
    tokens, entries, ranks = 6, 300, 1 + everything
    hidden, weight, bias = (torch.randn(x).bfloat16() for x in ((tokens, 4), (entries, 4), entries))
    for x in (weight, bias):
        attach(x.requires_grad_(), Accumulator(x.shape, x.shape, torch.float32, x.device))
    monkeypatch.setattr(collectives, "all_gather", lambda x, *_: torch.cat([x, x]))
    axis, extras = SimpleNamespace(group=None, size=ranks, rank=0), (0.5, 30.0) * everything
    head = Head(weight, bias if everything else None, axis, [entries] * ranks, *extras)
    targets = Targets(torch.arange(tokens) * 50 * ranks, ZLoss(1e-4) if everything else None)
    with Traffic(monkeypatch, tokens * entries) as traffic:
        head.losses(hidden, targets, torch.rand(tokens) if backward else None)
    assert traffic.passes() == passes


@pytest.mark.parametrize(
    "function, forward, backward",
    [
        (lambda x, y, w: norm.rms_norm(x, w, 1e-6), (1, 1), (2, 1)),
        (lambda x, y, w: activation.gated(x, y), (2, 1), (3, 2)),
        (lambda x, y, w: rotary.rotary(x, y, *torch.ones(2, 1, 3, 32)), (2, 2), (2, 2)),  # of q and of k
    ],
)
def test_reads_and_writes_of_the_element_wise_work(monkeypatch, function, forward, backward):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 3, 32), (2, 4, 3, 32), 32)]
    with Traffic(monkeypatch, inputs[0].numel()) as traffic:
        results = tree_leaves(function(*inputs))
    assert traffic.passes() == forward
    grads = [torch.ones_like(y) for y in results]
    with Traffic(monkeypatch, inputs[0].numel()) as traffic:
        torch.autograd.grad(results, inputs, grads, allow_unused=True)
    assert traffic.passes() == backward
