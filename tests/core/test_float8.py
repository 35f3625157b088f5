import copy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import torch_5d as t5
from tests import tiny
from tests.invariant import InvariantTest, Layout, gradients, layouts, plain_loss, share
from torch_5d.core import float8
from torch_5d.core.gradients import Accumulator

FP8 = {"fp8": True, "param_dtype": torch.bfloat16}


def with_torchao():
    """The Makefile installs it there."""
    return mock.patch.object(sys, "path", [*sys.path, str(Path(sys.prefix, "fp8"))])


def model(**sizes):
    torch.manual_seed(0)
    config = tiny.config("qwen2", **{"hidden_size": 64, "intermediate_size": 96} | sizes)
    return tiny.AutoModelForCausalLM.from_config(config)


def mixture():
    """With every expert chosen, rounding cannot change a token's route."""
    torch.manual_seed(0)
    config = tiny.config("mixtral", hidden_size=64, intermediate_size=96, num_experts_per_tok=4)
    return tiny.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


class TestFloat8(InvariantTest):
    def errors(self, layout, make=model):
        plain, batch = make(), tiny.batch()
        parallel = layout.apply(copy.deepcopy(plain))
        parallel.forward_backward(share(batch, parallel))
        plain_loss(plain, batch).backward()
        grads = t5.full_state_dict(parallel, grads=True)
        return [float((grads[name] - x).norm() / x.norm()) for name, x in gradients(plain).items()]

    @layouts(Layout(recompute="selective"), Layout(tp=2), Layout(pp=2, schedule="zb-v"))
    def test_gradients_differ_by_rounding_to_three_bits(self, layout):
        with with_torchao():
            narrow = self.errors(Layout(**layout.settings, **FP8))
        wide = self.errors(Layout(**layout.settings, param_dtype=torch.bfloat16))
        self.assertLess(max(narrow), 2**-3 * 1.5)
        self.assertGreater(sum(narrow), 3 * sum(wide))

    def test_experts(self):
        layout = Layout(ep=2, schedule="zb-h1", microbatches=2, **FP8)
        spies = [
            mock.patch.object(float8, name, wraps=getattr(float8, name))
            for name in ("grouped_product", "add_grouped_weight_gradient", "add_weight_gradient")
        ]
        with with_torchao(), spies[0] as products, spies[1] as grouped, spies[2] as dense:
            self.assertLess(max(self.errors(layout, mixture)), 2**-3 * 1.5)
        self.assertEqual([x.call_count for x in (products, grouped, dense)], [6 * 4, 6 * 2, 6 * 4])

    def test_what_cannot_be_fp8_is_named(self):
        with with_torchao():
            with self.assertRaisesRegex(t5.PlanError, "needs param_dtype=torch.bfloat16"):
                Layout(fp8=True).apply(model())
            with self.assertRaisesRegex(t5.PlanError, "finds no layer"):
                Layout(**FP8).apply(model(hidden_size=24))
            with self.assertWarnsRegex(UserWarning, "9 layers stay in bf16"):
                Layout(tp=2, **FP8).apply(model(intermediate_size=48))
        with (
            mock.patch.dict(sys.modules, torchao=None),
            self.assertRaisesRegex(t5.PlanError, "needs torchao"),
        ):
            Layout(**FP8).apply(model())


def weight_gradients(x, dy, ends, source):
    """Of a linear layer on all rows, and of experts, whose `x` has a row for each token."""
    dense, grouped = (Accumulator(s, s, torch.float32, x.device) for s in ((48, 32), (len(ends), 48, 32)))
    float8.add_weight_gradient(dense, *float8.by_feature(dy), *float8.by_feature(x[source]))
    factors = (*float8.quantised(dy, 0), None), (*float8.quantised(x, 0), source)
    float8.add_grouped_weight_gradient(grouped, ends, *factors)
    return dense.take(), grouped.take()


@pytest.mark.parametrize("ends", [[1, 17, 33, 50], [0, 0, 49, 50], [16, 32, 50, 50]])
def test_on_numbers_that_fp8_holds_the_products_are_exact(ends):
    """Features differ in size by 2^40, which only their own scales can span."""
    generator, ends = torch.Generator().manual_seed(0), torch.tensor(ends, dtype=torch.int32)
    x, dy, w = (
        torch.randint(-2, 3, s, generator=generator).bfloat16() for s in ((9, 32), (50, 48), (4, 32, 48))
    )
    source, sizes = torch.randint(9, (50,), generator=generator), 2.0 ** torch.linspace(-20, 20, 48).round()
    dy, w = dy * sizes.bfloat16(), w * sizes.bfloat16()
    rows, grads = (z.float().tensor_split(ends.tolist()[:-1]) for z in (x[source], dy))
    expected = torch.stack([b.T @ a for a, b in zip(rows, grads, strict=True)])
    dense, grouped = weight_gradients(x, dy, ends, source)
    assert torch.equal(grouped, expected) and torch.equal(dense, expected.sum(0))
    products = torch.cat([a @ b.float() for a, b in zip(rows, w, strict=True)])
    assert torch.equal(float8.grouped_product(x[source], w, ends).float(), products)


def test_torchs_kernels_take_these_layouts():
    x, dy, w = (torch.empty(s, dtype=torch.bfloat16, device="meta") for s in ((9, 32), (50, 48), (4, 48, 32)))
    ends, source = torch.empty(4, dtype=torch.int32, device="meta"), torch.empty(50, dtype=int, device="meta")
    assert [g.shape for g in weight_gradients(x, dy, ends, source)] == [(48, 32), (4, 48, 32)]
    assert float8.grouped_product(x[source], w.mT, ends).shape == (50, 48)
    assert float8.grouped_product(dy, w, ends).shape == (50, 32)
