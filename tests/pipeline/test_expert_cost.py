"""Stages are cut by what experts cost, which for small ones is far more than their multiplications."""

import pytest
import torch

from benchmarks.step.cases import Case
from torch_5d._parallelize import validate
from torch_5d.models.costs import segment_costs
from torch_5d.models.parts import ModelParts
from torch_5d.plan import Plan


def empty(model):
    with torch.device("meta"):
        return Case(model, "pp", 8192, "bf16").build()


@pytest.mark.parametrize(("dtype", "beside_the_head"), [(torch.float32, 1), (torch.bfloat16, 2)])
def test_faster_matmuls_move_a_block_to_the_heads_rank(dtype, beside_the_head):
    layers = validate(
        empty("moe"), {"pp": 2}, Plan(schedule="zb-v", param_dtype=dtype)
    ).stages.plan.stage_layers
    assert layers[0] + layers[3] == beside_the_head


def test_experts_cost_less_on_a_gpu_when_ep_gives_each_more_tokens():
    parts = ModelParts(empty("moe"))
    alone, spread = (segment_costs(parts, 4, Plan(ep=ep), 1, on_cpu=False) for ep in (1, 16))
    assert alone[1] > spread[1] > parts.costs(4)[1]
    assert alone[parts.exit] == parts.costs(4)[parts.exit]


def test_a_dense_model_costs_its_multiplications():
    parts = ModelParts(empty("wide"))
    assert segment_costs(parts, 2, Plan(), 1, on_cpu=False) == parts.costs(2)
