import copy
import sys
from pathlib import Path
from unittest import mock

import torch

import torch_5d as t5
from tests import tiny
from tests.invariant import InvariantTest, Layout, gradients, layouts, plain_loss, share

FP8 = {"fp8": True, "param_dtype": torch.bfloat16}


def with_torchao():
    """The Makefile installs it there."""
    return mock.patch.object(sys, "path", [*sys.path, str(Path(sys.prefix, "fp8"))])


def model(**sizes):
    torch.manual_seed(0)
    config = tiny.config("qwen2", **{"hidden_size": 64, "intermediate_size": 96} | sizes)
    return tiny.AutoModelForCausalLM.from_config(config)


class TestFloat8(InvariantTest):
    def errors(self, layout):
        plain, batch = model(), tiny.batch()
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
