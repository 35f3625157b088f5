"""What a step reads back from a device, seen on the meta device that stands for a GPU."""

from unittest import mock

import pytest
import torch

import torch_5d as t5
from tests import tiny
from torch_5d.core import compat, host_link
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


@pytest.mark.parametrize("mesh", [{"tp": 2, "dp": 4}, {"dp_replicate": 8}])
def test_only_copies_join_the_device_with_weights_on_the_host(mesh):
    """On CPU ranks both are one device, and in a dry run too. CUDA would refuse any other operator."""
    with torch.device("meta"):
        empty = tiny.AutoModelForCausalLM.from_config(tiny.config("qwen3"))
    mixed = set()
    with fake_rank(0, 8) as inner:

        def run(op, args, kwargs):
            tensors = [
                x for x in compat.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim
            ]
            on_host = [x.is_cpu for x in tensors]
            if any(on_host) and (op.namespace == "c10d" or not all(on_host)):
                mixed.add(op)
            return inner.run(op, args, kwargs)

        grid, ids = t5.init_mesh(**mesh, device="meta"), tiny.batch()["input_ids"]
        with (
            Meter(run),
            mock.patch.object(host_link, "empty", lambda x, dtype, _: torch.zeros(x, dtype=dtype)),
        ):
            model = t5.parallelize(empty, grid, t5.Plan(offload_weights=True, microbatches=2))
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            mixed.clear()
            model.forward_backward({"input_ids": ids})
            model(input_ids=ids, labels=ids).loss.backward()
            model.log_probs({"input_ids": ids}, grad=True).sum().backward()
            model.clip_grad_norm_(1.0)
            optimizer.step()
            t5.full_state_dict(model)
    assert mixed == {torch.ops.aten.copy_.default}
