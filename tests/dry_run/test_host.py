"""What a step reads back from a device, seen on the meta device that stands for a GPU."""

import pytest
import torch

import torch_5d as t5
from tests import tiny
from torch_5d.core import compat
from torch_5d.dry_run.device import fake_rank
from torch_5d.dry_run.meter import Meter
from torch_5d.runtime.agreement import _Header


def reads(family, mesh, plan):
    with torch.device("meta"):
        empty = tiny.AutoModelForCausalLM.from_config(tiny.config(family))
    found = []
    with fake_rank(0, 8) as inner:

        def run(op, args, kwargs):
            result = inner.run(op, args, kwargs)
            on_host = op is compat.READ or (isinstance(result, torch.Tensor) and result.is_cpu)
            found.extend(x.shape for x in args if on_host and isinstance(x, torch.Tensor) and x.is_meta)
            return result

        grid = t5.init_mesh(**mesh, device="meta")
        with Meter(run):
            model = t5.parallelize(empty, grid, t5.Plan(microbatches=2, param_dtype=torch.bfloat16, **plan))
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            found.clear()
            model.forward_backward(tiny.packed())
            model.clip_grad_norm_(1.0)
            optimizer.step()
    return found


@pytest.mark.parametrize("mesh", [{}, {"tp": 2, "cp": 2}])
def test_a_dense_step_reads_only_the_table_that_is_gathered_aside(mesh):
    assert reads("llama", mesh, {}) == [(8, len(_Header._fields))]
