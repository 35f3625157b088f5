"""What a GPU would be asked to do, as far as the meta device and a CPU can show it."""

import copy
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from tests.invariant import assert_same_gradients, gradients
from tests.tiny import config
from torch_5d.core.gradients import Accumulator, attach
from torch_5d.expert import permute
from torch_5d.expert.grouped import grouped_linear
from torch_5d.expert.layer import StackedExperts

aten = torch.ops.aten


def experts_of(family):
    if family == "mixtral":
        module = MixtralExperts(config("mixtral", experts_implementation="eager"))
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_local_experts": 4}
        module = GptOssExperts(GptOssConfig(experts_implementation="eager", **sizes))
    torch.manual_seed(0)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return module


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("capacity_factor", [None, 1.0])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_layer_suits_the_grouped_kernel_and_never_waits_for_the_device(family, capacity_factor):
    """The meta kernels check dtypes and strides, and a meta tensor has no value for the host to read."""
    meta = torch.device("meta")
    module = experts_of(family).to(meta, torch.bfloat16)
    weights = module.gate_up_proj, module.down_proj
    for weight in weights:
        attach(weight, Accumulator(weight.shape, weight.shape, torch.float32, meta))
        weight.accumulator.view()
    layer = StackedExperts(module, None, meta, 1, layer=0, capacity_factor=capacity_factor)
    x = torch.empty(13, 16, dtype=torch.bfloat16, device=meta, requires_grad=True)
    index = torch.empty(13, 2, dtype=torch.long, device=meta)
    with Calls() as log:
        y = layer.forward(x, index, torch.empty(13, 2, device=meta, requires_grad=True))
        y.backward(torch.empty_like(y))

    products = [args for op, args in log.calls if op is aten._grouped_mm.default]
    by_weight = [(a, b) for a, b, *_ in products if b.ndim == 2]
    assert (len(products), len(by_weight)) == (6, 2)
    # In any other layout the kernel asserts on the device that groups are multiples of 16 bytes.
    assert all(a.stride(0) == 1 and b.stride(1) == 1 for a, b in by_weight)
    passes = [
        op
        for op, args in log.calls
        if not op.is_view and op is not aten._grouped_mm.default and getattr(args[0], "ndim", 0) == 3
    ]
    assert passes == [aten.add_.Tensor] * 2


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_kernel_that_skips_empty_groups_spoils_no_gradient(family):
    def skipping(a, b, offs, right=torch.nn.functional.grouped_mm):
        empty = offs.diff(prepend=offs.new_zeros(1)) == 0
        y = right(a, b, offs=offs)
        return y.masked_fill(empty[:, None, None], torch.nan) if y.ndim == 3 else y

    def found(module, forward):
        torch.manual_seed(1)
        inputs = {
            "x": torch.randn(3, 16, requires_grad=True),
            "weights": torch.rand(3, 2, requires_grad=True),
        }
        y = forward(inputs["x"], torch.tensor([[0, 2], [2, 0], [0, 2]]), inputs["weights"])
        y.square().sum().backward()
        return gradients(module) | {name: x.grad for name, x in inputs.items()} | {"y": y.detach()}

    def ours(fills):
        module = copy.deepcopy(plain)
        with (
            mock.patch.object(torch.nn.functional, "grouped_mm", skipping),
            mock.patch.object(permute, "_fills_groups", lambda _: fills),
        ):
            return found(module, StackedExperts(module, None, torch.device("cpu"), 1).forward)

    plain = experts_of(family)
    filled, unfilled = ours(True), ours(False)
    assert_same_gradients(filled, found(plain, plain))
    assert unfilled["down_proj"].isnan().any()


def test_in_fp16_an_expert_never_overflows_on_a_token_that_did_not_choose_it():
    module = experts_of("mixtral").half()
    module.gate_up_proj.data[1] = 100
    inputs = torch.ones(3, 16).half(), torch.tensor([[0, 2]] * 3), torch.ones(3, 2).half()
    on_gpu = permute._fills_groups(inputs[0].to("meta"))
    with mock.patch.object(permute, "_fills_groups", lambda _: on_gpu):
        y = StackedExperts(module, None, torch.device("cpu"), 1).forward(*inputs)
    torch.testing.assert_close(y, module(*inputs), rtol=1e-2, atol=1e-2)


def test_the_grouped_kernel_gets_no_more_groups_than_cuda_takes():
    for experts, calls in ((1023, 1), (1024, 0)):
        x, weight = torch.randn(experts, 4), torch.randn(experts, 4, 4)
        with Calls() as log:
            y = grouped_linear(x, weight, torch.arange(1, experts + 1, dtype=torch.int32))
        assert sum(op is aten._grouped_mm.default for op, _ in log.calls) == calls
        torch.testing.assert_close(y, torch.einsum("eoi,ei->eo", weight, x))
